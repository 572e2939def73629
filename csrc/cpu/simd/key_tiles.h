// The backward pass's view of a layout: the rows of K cut into tiles, each with the list of those who see it.
#pragma once

#include <vector>

#include "cpu/simd/tiles.h"

namespace divid::cpu::DIVID_ISA {

// Who sees a range: one branch, or both.
enum Region { kVideo, kKeyframes, kShared, kRegions };

struct Viewer {
  int segment;
  Region region;
  Span span;
};

// Every viewer of a tile has all of its rows in range. A tile with no viewer still needs its zero gradient.
struct KeyTile {
  bool of_keyframes;
  int64_t start;
  int keys;
  int viewers;  // An index into `KeyTiles::viewers`.
  double cost_before;
};

// The tiles of one K/V head, with their costs in products of a query and a key.
struct KeyTiles {
  std::vector<KeyTile> tiles;
  std::vector<std::vector<Viewer>> viewers;
  double cost = 0;

  explicit KeyTiles(const DualAttentionInputs& in) {
    std::vector<Viewer> of_rows, of_keyframes;
    for (int index = 0; index < in.layout.segments; ++index) {
      const Segment& segment = in.layout.table[index];
      of_rows.push_back({index, kShared, lead_of(segment)});
      of_rows.push_back({index, kVideo, video_of(segment)});
      of_rows.push_back({index, kShared, text_of(segment)});
      of_keyframes.push_back({index, kKeyframes, keys_of(segment)});
    }
    cut(in, of_rows, in.k.rows, false);
    cut(in, of_keyframes, in.key_k.rows, true);
  }

 private:
  // Ranges may overlap in any way, so the rows are first cut at both ends of every one.
  void cut(const DualAttentionInputs& in, const std::vector<Viewer>& all, int64_t rows, bool of_keyframes) {
    std::vector<int64_t> cuts{0, rows};
    for (const Viewer& viewer : all) cuts.insert(cuts.end(), {viewer.span.start, viewer.span.stop});
    std::sort(cuts.begin(), cuts.end());
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

    const size_t first = viewers.size();
    viewers.resize(first + cuts.size() - 1);
    for (const Viewer& viewer : all) {
      size_t piece = std::lower_bound(cuts.begin(), cuts.end(), viewer.span.start) - cuts.begin();
      for (; cuts[piece] < viewer.span.stop; ++piece) viewers[first + piece].push_back(viewer);
    }

    for (size_t piece = 0; piece + 1 < cuts.size(); ++piece) {
      for (int64_t start = cuts[piece]; start < cuts[piece + 1]; start += kKeyTile) {
        const int keys = std::min<int64_t>(kKeyTile, cuts[piece + 1] - start);
        tiles.push_back({of_keyframes, start, keys, int(first + piece), cost});
        cost += keys;  // Writing a row's gradient costs about as much as one more query.
        for (const Viewer& viewer : viewers[first + piece]) {
          const Segment& segment = in.layout.table[viewer.segment];
          const int64_t blind = std::max<int64_t>(0, start + keys / 2 - viewer.span.first_hidden - segment.query_start);
          cost += 1.0 * keys * (segment.queries - blind);
        }
      }
    }
  }
};

}  // namespace divid::cpu::DIVID_ISA
