// Few queries meet many keys, so each region's keys are split across blocks. The host plans the splits from the
// layout's bounds alone, and each block finds its share from the table.
#pragma once

#include <algorithm>

#include "launch.cuh"
#include "matmul.cuh"
#include "rows.cuh"

namespace divid::gpu {

// The most rows that a segment has in each Region.
struct Capacity {
  int rows[kRegions];
};

// Cuts every region into splits of the same length. They are numbered through the regions in order.
struct Splits {
  int length, first_keys, first_text, first_lead, count;

  Splits(const Capacity& capacity, int tiles) : length(tiles * kTileRows) {
    first_keys = ceil_div(capacity.rows[kVideo], length);
    first_text = first_keys + ceil_div(capacity.rows[kKeys], length);
    first_lead = first_text + ceil_div(capacity.rows[kText], length);
    count = first_lead + ceil_div(capacity.rows[kLead], length);
  }

  DIVID_DEVICE Region region(int split) const {
    return split < first_keys ? kVideo : split < first_text ? kKeys : split < first_lead ? kText : kLead;
  }

  // Empty where the segment is shorter than the longest.
  DIVID_DEVICE Range rows(int split, const Segment& segment) const {
    const Region own = region(split);
    const int first = own == kVideo ? 0 : own == kKeys ? first_keys : own == kText ? first_text : first_lead;
    const Range all = rows_of(segment, own);
    const int start = all.start + lesser((split - first) * length, all.stop - all.start);
    return {start, start + lesser(length, all.stop - start)};
  }
};

// The splits with which `query_tiles` tiles finish soonest. Time is counted in the steps of one block's main loop.
inline Splits plan_splits(const Capacity& capacity, int64_t query_tiles, int multiprocessors) {
  constexpr double kStepsToStartAndMerge = 2;
  constexpr int kMostSplitsOfRegion = 128;
  const double slots = kBlocksPerMultiprocessor * multiprocessors;
  int longest = 1;
  double steps = 0;
  for (const int rows : capacity.rows) {
    longest = std::max(longest, ceil_div(rows, kTileRows));
    steps += static_cast<double>(query_tiles) * ceil_div(rows, kTileRows);
  }
  int best_tiles = longest;
  double best_time = kInfinity;
  for (int count = 1; count <= std::min(longest, kMostSplitsOfRegion); ++count) {
    const int tiles = ceil_div(longest, count);
    const double blocks = static_cast<double>(query_tiles) * Splits(capacity, tiles).count;
    const double alone = tiles + kStepsToStartAndMerge;
    // With more blocks than slots, the last ones run on for about half their length after the others end.
    const double queued = (steps + blocks * kStepsToStartAndMerge) / slots + alone / 2;
    const double time = blocks <= slots ? alone : std::max(alone, queued);
    if (time < best_time) best_time = time, best_tiles = tiles;
  }
  return Splits(capacity, best_tiles);
}

// A grid [splits, segments, kv_heads, query tiles]. Neighbouring blocks read the same keys, and find them in L2.
struct SplitGrid {
  const Segment* table;
  int segments, kv_heads, group, query_tiles;
  bool voters_only;
  Splits splits;

  // For all queries and regions.
  static SplitGrid for_attention(const Layout& l, const AttentionShape& shape, int multiprocessors) {
    return plan(l, shape, {{l.max_video, l.max_keys, l.max_text, l.max_lead}}, false, multiprocessors);
  }

  // For the voters and the temporal branch.
  static SplitGrid for_votes(const Layout& l, const AttentionShape& shape, int multiprocessors) {
    return plan(l, shape, temporal_capacity(l), true, multiprocessors);
  }

  static Capacity temporal_capacity(const Layout& l) { return {{l.max_video, 0, l.max_text, l.max_lead}}; }

  int64_t blocks() const { return product({splits.count, segments, kv_heads, query_tiles}); }

 private:
  static SplitGrid plan(const Layout& layout, const AttentionShape& shape, const Capacity& capacity, bool voters_only,
                        int multiprocessors) {
    const int group = shape.heads / shape.kv_heads;
    const int rows = checked_index("queries x heads", product({layout.total_queries, shape.heads})) / shape.kv_heads;
    const int query_tiles = ceil_div((voters_only ? layout.max_voters : layout.max_queries) * group, kTileRows);
    // In a ragged batch many of the grid's tiles hold no query, and their blocks end at once.
    const int64_t used = std::min(int64_t{layout.segments} * query_tiles, int64_t{rows} / kTileRows + layout.segments);
    const Splits splits = plan_splits(capacity, used * shape.kv_heads, multiprocessors);
    return {layout.table, layout.segments, shape.kv_heads, group, query_tiles, voters_only, splits};
  }
};

// One block's share of a SplitGrid: a tile of queries and a split of keys.
class SplitTask {
  BlockCoordinates block_;

 public:
  const int first_row, kv_head, segment_index, split;
  const Segment segment;
  const Region region;
  const FoldedQueries queries;
  const Range keys;  // without those that the whole tile cannot see

  DIVID_DEVICE explicit SplitTask(const SplitGrid& grid)
      : first_row(block_.take(grid.query_tiles) * kTileRows),
        kv_head(block_.take(grid.kv_heads)),
        segment_index(block_.take(grid.segments)),
        split(block_.rest()),
        segment(load_global(grid.table + segment_index)),
        region(grid.splits.region(split)),
        queries(segment, grid.voters_only ? segment.voters : segment.queries, grid.group, kv_head),
        keys(visible(grid.splits.rows(split, segment), first_row + kTileRows - 1)),
        stop_for_all_(visible(keys, first_row).stop),
        stop_{visible(keys, row(0)).stop, visible(keys, row(1)).stop} {}

  DIVID_DEVICE bool block_has_queries() const { return first_row < queries.rows; }
  // While decoding only the first warp has any. The others just help to copy.
  DIVID_DEVICE bool warp_has_queries() const { return first_row + 16 * static_cast<int>(warp_index()) < queries.rows; }

  // One of this lane's two rows.
  DIVID_DEVICE int row(int half) const { return first_row + own_row(half); }
  DIVID_DEVICE bool has_row(int half) const { return row(half) < queries.rows; }

  // Of the products with the tile of keys from `first` on, sets to -inf those at which a row must not look.
  DIVID_DEVICE void mask(Accumulator<kTileRows>& products, int first) const {
    if (first + kTileRows <= stop_for_all_) return;
    const int stop[2] = {stop_[0] - first - own_column(), stop_[1] - first - own_column()};
    products.for_each([&](float& x, int half, int offset) { x = offset < stop[half] ? x : -kInfinity; });
  }

 private:
  DIVID_DEVICE Range visible(Range rows, int folded_row) const {
    return {rows.start, region == kText ? lesser(rows.stop, queries.horizon(folded_row)) : rows.stop};
  }

  const int stop_for_all_, stop_[2];
};

}  // namespace divid::gpu
