// The backward pass's view of the keys: a tile of rows, whatever segments and regions they belong to.
#pragma once

#include "rows.cuh"

namespace divid::gpu {

// The rows of a tile that one walk through one segment's queries serves. They do not overlap.
struct Visit {
  Range branch;  // of the video, or of the keyframes
  Range text, lead;

  DIVID_DEVICE bool empty() const { return branch.empty() && text.empty() && lead.empty(); }

  // The first folded row that sees `key`. All later rows see it too.
  DIVID_DEVICE int first_to_see(int key, const FoldedQueries& queries) const {
    if (branch.contains(key) || lead.contains(key)) return 0;
    return text.contains(key) ? queries.first_to_see_text(key) : +kMaxInt;
  }

  DIVID_DEVICE int first_to_see_any(const FoldedQueries& queries) const {
    return branch.empty() && lead.empty() ? queries.first_to_see_text(text.start) : 0;
  }
};

struct KeyTile {
  int first;
  bool keyframes;  // whether these are rows of key_k and key_v

  // As a rule one pass serves all of a segment's regions, so that a tile in which two meet takes no longer than its
  // neighbours. Where they overlap, a row counts once for each, and each gets a pass of its own.
  static constexpr int kPasses = 3;

  DIVID_DEVICE Visit visit(const Segment& segment, int pass) const {
    const auto [branch, text, lead] = rows_in(segment);
    const bool apart = branch.overlap(text).empty() && branch.overlap(lead).empty() && text.overlap(lead).empty();
    return {pass == 0 ? branch : Range::nothing(), pass == (apart ? 0 : 1) ? text : Range::nothing(),
            pass == (apart ? 0 : 2) ? lead : Range::nothing()};
  }

  struct Readers {
    Range segments;  // No segment outside these reads the tile.
    uint64_t rows;   // One bit for each row that some segment reads.
  };

  // Needs the whole warp.
  DIVID_DEVICE Readers find_readers(const Layout& layout) const {
    Range segments = Range::nothing();
    uint64_t rows = 0;
    for (int index = lane_index(); index < layout.segments; index += kLanes) {
      const Visit all = rows_in(load_global(layout.table + index));
      if (!all.empty()) segments = segments.hull({index, index + 1});
      rows |= bits_of(all.branch) | bits_of(all.text) | bits_of(all.lead);
    }
    return {hull_lanes(segments), reduce_lanes(rows, 1, kLanes, [](uint64_t a, uint64_t b) { return a | b; })};
  }

 private:
  DIVID_DEVICE Visit rows_in(const Segment& segment) const {
    const auto own = [&](Region region) { return rows_of(segment, region).overlap({first, first + kTileRows}); };
    if (keyframes) return {own(kKeys), Range::nothing(), Range::nothing()};
    return {own(kVideo), own(kText), own(kLead)};
  }

  DIVID_DEVICE uint64_t bits_of(Range rows) const {
    return rows.empty() ? 0 : ~uint64_t{0} >> (kTileRows - (rows.stop - rows.start)) << (rows.start - first);
  }
};

}  // namespace divid::gpu
