// frame_scores (Eq. 4). A weight needs its row's whole sum, so the logits are computed twice rather than stored:
// `sum_split` finds the sums, `weigh_keys` adds up the weights that each key gets, and `sum_frames` those of each
// frame.
#include "softmax.cuh"
#include "splits.cuh"

namespace divid::gpu {
namespace {

struct Arguments {
  FrameScoresParams params;
  SplitGrid grid;
  Splits key_tiles;  // splits of one tile each
  int parts;         // how many blocks share the voters of one tile and head
  float* split_lse;  // [segments, kv_heads, query tiles, splits, kTileRows]
  float* key_mass;   // [segments, key tiles, parts, kv_heads, kTileRows]; not written for a tile with no frame
  Range* frames_in;  // [segments, key tiles]: no other frame has a row in the tile

  // Of the tile of voters from `first_row` on.
  DIVID_DEVICE float* lse_of(int segment, int kv_head, int first_row) const {
    const int64_t rows_before = int64_t{segment * grid.kv_heads + kv_head} * grid.query_tiles * kTileRows + first_row;
    return split_lse + rows_before * grid.splits.count;
  }

  DIVID_DEVICE int64_t tile_index(int segment, int tile) const { return int64_t{segment} * key_tiles.count + tile; }
  DIVID_DEVICE float* mass_of(int segment, int tile) const {
    return key_mass + tile_index(segment, tile) * parts * grid.kv_heads * kTileRows;
  }
};

template <class T, int kDim>
DIVID_KERNEL sum_split(const Arguments args) {
  const FrameScoresParams& params = args.params;
  const SplitTask task(args.grid);
  if (!task.block_has_queries()) return;

  OnlineSoftmax softmax;
  if (!task.keys.empty()) {
    auto& stages = shared_memory<Tile<T, kTileRows, kDim>[2]>();
    const KeyHead<T> k(params.k, task.kv_head);
    stages[0].start_copy(k.rows(task.keys.start, task.keys.stop));
    stages[1].start_copy(task.queries.source<T>(params.q, task.first_row));
    wait_for_copies();
    sync_threads();  // The voters have landed, in the stage that is not yet in use.
    const Operand<T, kDim> voters(stages[1]);

#pragma unroll 1
    for (int first = task.keys.start, stage = 0; first < task.keys.stop; first += kTileRows, stage ^= 1) {
      wait_for_copies();
      sync_threads();  // This stage has landed, and every warp is done with the other.
      if (first + kTileRows < task.keys.stop) stages[stage ^ 1].start_copy(k.rows(first + kTileRows, task.keys.stop));
      if (!task.warp_has_queries()) continue;

      Accumulator<kTileRows> products = multiply_transposed(voters, stages[stage]);
      task.mask(products, first);
      softmax.update(products, log2_scale(params.shape));
    }
  }

  softmax.finish();
  float* lse = args.lse_of(task.segment_index, task.kv_head, task.first_row) + task.split * kTileRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (own_column() == 0) store_global(lse + own_row(half), softmax.log_sum_exp(half));
  }
}

template <class T, int kDim>
struct VoterTile {
  Tile<T, kTileRows, kDim> q;
  float lse[kTileRows];

  // Starts to copy the voters, and meanwhile joins their splits, with two threads a row.
  DIVID_DEVICE void fetch(const Arguments& args, const FoldedQueries& voters, const float* split_lse, int first) {
    q.start_copy(voters.source<T>(args.params.q, first));
    const int row = thread_index() / 2, count = args.grid.splits.count;
    float maximum = -kInfinity, sum = 0.f;
    for (int first_split = thread_index() % 2; first_split < count; first_split += 2 * kBatch) {
      const float* source = split_lse + (first_split * kTileRows + row);
      float parts[kBatch], highest = maximum;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = first_split + 2 * i < count ? load_global(source + 2 * i * kTileRows) : -kInfinity;
        highest = fmaxf(highest, parts[i]);
      }
      sum *= fast_exp2(maximum - shift_for(highest));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sum += fast_exp2(parts[i] - shift_for(highest));
      maximum = highest;
    }
    const float highest = max_lanes(maximum, 1, 2);
    const float joined = highest + log2f(sum_lanes(sum * fast_exp2(maximum - shift_for(highest)), 1, 2));
    // A row past the last voter gives every key the weight exp2(-inf).
    if (thread_index() % 2 == 0) store_shared(&lse[row], first + row < voters.rows ? joined : +kInfinity);
  }

  // That of the voter who is column `own_column() + offset` of a product with this tile. One load serves two columns.
  DIVID_DEVICE float lse_at(int offset) const {
    return load_shared(reinterpret_cast<const Vector<float, 2>*>(lse) + own_column() / 2 + offset / 2).at[offset % 2];
  }
};

// The smallest range that holds those of the segment's frames that have a row among `keys`, a tile at most.
DIVID_DEVICE Range frames_among(Range keys, const Segment& segment, const int32_t* frame_of_row) {
  Range frames = Range::nothing();
#pragma unroll
  for (int step = 0; step < kTileRows; step += kLanes) {
    const int key = keys.start + step + lane_index();
    const int frame = key < keys.stop ? load_global(frame_of_row + key) : -1;
    if (Range{segment.frames_start, segment.frames_stop}.contains(frame)) frames = frames.hull({frame, frame + 1});
  }
  return hull_lanes(frames);
}

// A block keeps one tile of keys of one head. In its products a row is a key and a column a voter, so that summing
// over voters stays within a quad.
template <class T, int kDim>
DIVID_KERNEL weigh_keys(const Arguments args) {
  const FrameScoresParams& params = args.params;
  BlockCoordinates block;
  const int kv_head = block.take(args.grid.kv_heads), part = block.take(args.parts);
  const int tile = block.take(args.key_tiles.count), segment_index = block.rest();
  const Segment segment = load_global(params.layout.table + segment_index);
  const Range rows = args.key_tiles.rows(tile, segment);
  const Range frames = segment.voters > 0 ? frames_among(rows, segment, params.frame_of_row) : Range::nothing();
  if (thread_index() == 0 && kv_head == 0 && part == 0) {
    store_global(args.frames_in + args.tile_index(segment_index, tile), frames);
  }
  if (frames.empty()) return;

  const FoldedQueries voters(segment, segment.voters, args.grid.group, kv_head);
  const int first_row = part * kTileRows, step = args.parts * kTileRows;
  float mass[2] = {};
  if (first_row < voters.rows) {
    auto& stages = shared_memory<VoterTile<T, kDim>[2]>();
    const auto fetch = [&](int stage, int first) {
      stages[stage].fetch(args, voters, args.lse_of(segment_index, kv_head, first), first);
    };
    stages[1].q.start_copy(KeyHead<T>(params.k, kv_head).rows(rows.start, rows.stop));
    fetch(0, first_row);
    wait_for_copies();
    sync_threads();  // The keys have landed, in the stage that is not yet in use.
    const Operand<T, kDim> keys(stages[1].q);
    // Rows past the end of `rows` need no mask, for nothing reads their mass.
    const bool causal = args.key_tiles.region(tile) == kText;

#pragma unroll 1
    for (int first = first_row, stage = 0; first < voters.rows; first += step, stage ^= 1) {
      wait_for_copies();
      sync_threads();  // This stage has landed, and every warp is done with the other.
      if (first + step < voters.rows) fetch(stage ^ 1, first + step);

      Accumulator<kTileRows> products = multiply_transposed(keys, stages[stage].q);
      if (causal) {
        products.for_each([&](float& x, int half, int offset) {
          const int first_to_see = voters.first_to_see_text(lesser(rows.start + own_row(half), rows.stop - 1));
          x = offset >= first_to_see - first - own_column() ? x : -kInfinity;
        });
      }
      products.for_each([&](float x, int half, int offset) {
        mass[half] += fast_exp2(x * log2_scale(params.shape) - stages[stage].lse_at(offset));
      });
    }
  }

  float* target = args.mass_of(segment_index, tile) + (part * args.grid.kv_heads + kv_head) * kTileRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = sum_lanes(mass[half], 1, kQuad);
    if (own_column() == 0) store_global(target + own_row(half), total);
  }
}

// A warp takes one frame of one segment.
DIVID_KERNEL sum_frames(const Arguments args) {
  const FrameScoresParams& params = args.params;
  const int width = params.layout.max_frames;
  BlockCoordinates block;
  const int column = block.take(ceil_div(width, kWarps)) * kWarps + warp_index(), segment_index = block.rest();
  if (column >= width) return;
  const Segment segment = load_global(params.layout.table + segment_index);
  const bool exists = column < segment.frames_stop - segment.frames_start;

  float score = exists ? 0.f : -kInfinity;
  if (exists && segment.voters > 0) {
    const int frame = segment.frames_start + column, sums = args.parts * args.grid.kv_heads;
    const Range* frames_in = args.frames_in + args.tile_index(segment_index, 0);
    const auto holds_frame = [&](int tile) { return load_global(frames_in + tile).contains(frame); };
    for_each_match({0, args.key_tiles.count}, holds_frame, [&](int tile) {
      const Range rows = args.key_tiles.rows(tile, segment);
      const float* mass = args.mass_of(segment_index, tile);
      for (int row = lane_index(); row < rows.stop - rows.start; row += kLanes) {
        if (load_global(params.frame_of_row + rows.start + row) != frame) continue;
#pragma unroll 4
        for (int i = 0; i < sums; ++i) score += load_global(mass + i * kTileRows + row);
      }
    });
    score = sum_lanes(score) / (segment.voters * params.shape.heads);
  }
  if (lane_index() == 0) store_global(params.scores + int64_t{segment_index} * width + column, score);
}

Arguments plan(const FrameScoresParams& params, int multiprocessors, Workspace& workspace) {
  const Layout& layout = params.layout;
  const SplitGrid grid = SplitGrid::for_votes(layout, params.shape, multiprocessors);
  const Splits key_tiles(SplitGrid::temporal_capacity(layout), 1);
  // Frames lie in the video as a rule, so only its tiles count towards filling the device.
  const int64_t busy = product({layout.segments, grid.kv_heads, std::max(key_tiles.first_keys, 1)});
  const int64_t slots = kBlocksPerMultiprocessor * multiprocessors;
  const int parts = std::min<int64_t>(ceil_div(slots, busy), grid.query_tiles);
  auto* split_lse = workspace.take<float>({grid.blocks(), kTileRows});
  auto* key_mass = workspace.take<float>({layout.segments, key_tiles.count, parts, grid.kv_heads, kTileRows});
  auto* frames_in = workspace.take<Range>({layout.segments, key_tiles.count});
  return {params, grid, key_tiles, parts, split_lse, key_mass, frames_in};
}

template <class T, int kDim>
struct FrameScores {
  static void run(const Arguments& args, const Launch& launch) {
    const Layout& layout = args.params.layout;
    if (layout.max_frames == 0) return;
    // With no voter the first two grids are empty.
    const int64_t key_blocks = product({layout.segments, args.key_tiles.count, args.parts, args.grid.kv_heads});
    const int64_t frame_blocks = product({layout.segments, ceil_div(layout.max_frames, kWarps)});
    start("sum_split", sum_split<T, kDim>, args.grid.blocks(), sizeof(Tile<T, kTileRows, kDim>[2]), launch, args);
    start("weigh_keys", weigh_keys<T, kDim>, key_blocks, sizeof(VoterTile<T, kDim>[2]), launch, args);
    start("sum_frames", sum_frames, frame_blocks, 0, launch, args);
  }
};

}  // namespace
}  // namespace divid::gpu

template <>
size_t divid::workspace_bytes<divid::Cuda>(const FrameScoresParams& params, int32_t workers) {
  gpu::Workspace workspace;
  gpu::plan(params, workers, workspace);
  return workspace.bytes();
}

template <>
void divid::run<divid::Cuda>(const FrameScoresParams& params, const Launch& launch) {
  gpu::Workspace workspace(launch.workspace);
  gpu::dispatch<gpu::FrameScores>(params.shape, gpu::plan(params, launch.workers, workspace), launch);
}
