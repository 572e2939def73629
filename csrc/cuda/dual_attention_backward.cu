// dual_attention, backward. With two coefficients a row and region, the two gated branches have the gradients of one
// plain attention. The queries' gradient and the keys' come from separate kernels, each of which owns what it writes:
// that costs two more matrix products than atomic additions would, and makes reruns bit-identical.
#include "softmax.cuh"
#include "splits.cuh"

namespace divid::gpu {
namespace {

// A key's weight, gates included, is exp2(logit - lse). Its logit's gradient is weight (out_grad·v - delta).
struct alignas(8) Coefficients {
  float lse, delta;
};

struct Arguments {
  DualAttentionBackwardParams params;
  SplitGrid grid;
  int64_t rows;                // queries x heads
  int k_tiles;                 // of k; those of key_k follow
  Coefficients* coefficients;  // [video, keys, or text and lead; kv_heads; all queries, folded]
  float* split_q_grad;         // [rows, splits, head_dim]

  // Those of the folded rows from `query` on.
  DIVID_DEVICE Coefficients* coefficients_of(Region region, int kv_head, int query) const {
    const int folded = (kv_head * params.in.layout.total_queries + query) * grid.group;
    return coefficients + lesser(region, kText) * rows + folded;
  }
};

// A block takes one query, and each warp one head at a time.
template <class T, int kDim>
DIVID_KERNEL find_coefficients(const Arguments args) {
  constexpr int kWidth = kDim / kLanes;
  const DualAttentionBackwardParams& params = args.params;
  const int query = block_index(), heads = params.in.shape.heads, column = kWidth * lane_index();
  const Gates gates(params.in.router_logits + int64_t{2} * query);
  const T* out_grads = static_cast<const T*>(params.out_grad.data) + query * params.out_grad.row_stride + column;

  float difference = 0.f;
  for (int head = warp_index(); head < heads; head += kWarps) {
    const auto out_grad = load_vector<kWidth>(out_grads + head * params.out_grad.head_stride);
    float lse[2], delta[2] = {};
#pragma unroll
    for (int branch = 0; branch < 2; ++branch) {
      const int64_t index = branch * args.rows + query * heads + head;
      const auto out = load_vector<kWidth>(params.branch_out + index * kDim + column);
      lse[branch] = load_global(params.branch_lse + index) - gates.logarithm[branch];  // +inf behind a closed gate
#pragma unroll
      for (int c = 0; c < kWidth; ++c) delta[branch] += to_float(out_grad.at[c]) * out.at[c];
    }
    delta[kTemporal] = sum_lanes(delta[kTemporal]);
    delta[kSpatial] = sum_lanes(delta[kSpatial]);
    difference += delta[kTemporal] - delta[kSpatial];

    // A key that both branches see has the sum of their weights, and the mean of their deltas under those weights.
    const float least = fminf(lse[kTemporal], lse[kSpatial]);
    const float temporal = fast_exp2(least - lse[kTemporal]), spatial = fast_exp2(least - lse[kSpatial]);
    const float mean_delta = (temporal * delta[kTemporal] + spatial * delta[kSpatial]) / (temporal + spatial);
    if (lane_index() == 0) {
      const int kv_head = head / args.grid.group, member = head % args.grid.group;
      store_global(args.coefficients_of(kVideo, kv_head, query) + member, {lse[kTemporal], delta[kTemporal]});
      store_global(args.coefficients_of(kKeys, kv_head, query) + member, {lse[kSpatial], delta[kSpatial]});
      store_global(args.coefficients_of(kText, kv_head, query) + member,
                   {least - log2f(temporal + spatial), mean_delta});
    }
  }

  auto& differences = shared_memory<float[kWarps]>();
  if (lane_index() == 0) store_shared(&differences[warp_index()], difference);
  sync_threads();  // Every warp has stored the sum over its heads.
  if (thread_index() == 0) {
    float total = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += load_shared(&differences[warp]);
    const float gradient = gates.value[kTemporal] * gates.value[kSpatial] * total;
    store_rounded(params.router_grad + int64_t{2} * query, {gradient, -gradient});
  }
}

// On the grid of the forward pass.
template <class T, int kDim>
DIVID_KERNEL differentiate_queries(const Arguments args) {
  const DualAttentionInputs& in = args.params.in;
  const SplitTask task(args.grid);
  if (!task.block_has_queries()) return;

  Accumulator<kDim> q_grad;
  if (!task.keys.empty()) {
    auto& stages = shared_memory<KeyValueTiles<T, kDim>[2]>();
    const KeyValueHeads<T> heads(in, task.region == kKeys, task.kv_head);
    stages[0].start_copy(heads, task.keys.start, task.keys.stop);
    stages[1].k.start_copy(task.queries.source<T>(in.q, task.first_row));
    stages[1].v.start_copy(task.queries.source<T>(args.params.out_grad, task.first_row));
    const Coefficients* all = args.coefficients_of(task.region, task.kv_head, task.queries.first_query);
    Coefficients own[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (task.has_row(half)) own[half] = load_global(all + task.row(half));
    }
    wait_for_copies();
    sync_threads();  // The queries and their outputs' gradients have landed, in the stage that is not yet in use.
    const Operand<T, kDim> queries(stages[1].k), out_grad(stages[1].v);

#pragma unroll 1
    for (int first = task.keys.start, stage = 0; first < task.keys.stop; first += kTileRows, stage ^= 1) {
      wait_for_copies();
      sync_threads();  // This stage has landed, and every warp is done with the other.
      if (first + kTileRows < task.keys.stop) stages[stage ^ 1].start_copy(heads, first + kTileRows, task.keys.stop);
      if (!task.warp_has_queries()) continue;

      Accumulator<kTileRows> logits = multiply_transposed(queries, stages[stage].k);
      task.scale_and_mask(logits, in.shape.scale * kLog2E, first);
      Accumulator<kTileRows> logit_grad = multiply_transposed(out_grad, stages[stage].v);
      logit_grad.for_each([&](float& x, int half, int offset) {
        x = fast_exp2(logits(half, offset) - own[half].lse) * (x - own[half].delta);
      });
      add_product(q_grad, logit_grad, stages[stage].k);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!task.has_row(half)) continue;
    const int64_t index = task.queries.flat_index(task.row(half), in.shape.heads) * args.grid.splits.count + task.split;
    q_grad.store_row(half, args.split_q_grad + index * kDim, in.shape.scale);
  }
}

// A thread takes four columns.
template <class T, int kDim>
DIVID_KERNEL sum_query_gradients(const Arguments args) {
  const int64_t element = 4 * (int64_t{block_index()} * kThreads + thread_index());
  if (element >= args.rows * kDim) return;
  const int count = args.grid.splits.count;
  const float* parts = args.split_q_grad + element / kDim * count * kDim + element % kDim;
  float sum[4] = {};
#pragma unroll 8
  for (int split = 0; split < count; ++split) {
    const auto part = load_vector<4>(parts + split * kDim);
#pragma unroll
    for (int c = 0; c < 4; ++c) sum[c] += part.at[c];
  }
  store_rounded(static_cast<T*>(args.params.q_grad) + element, sum);
}

template <class T, int kDim>
struct QueryTiles {
  // At head_dim 128, twice as many rows would leave neither the registers nor the memory for a second block.
  static constexpr int kRows = 4096 / kDim;
  Tile<T, kRows, kDim> q, out_grad;
  Coefficients coefficients[kRows];

  // Rows past the last are all zeros, so they add nothing to any gradient and need no mask.
  DIVID_DEVICE void start_copy(const Arguments& args, const FoldedQueries& queries, const Coefficients* all,
                               int first) {
    q.start_copy(queries.source<T>(args.params.in.q, first));
    out_grad.start_copy(queries.source<T>(args.params.out_grad, first));
    const int row = thread_index();
    if (row < kRows) copy_async(&coefficients[row], all + first + row, first + row < queries.rows);
  }

  // Those of the row that is column `own_column() + offset` of a product with this tile. One load serves two columns.
  DIVID_DEVICE Coefficients coefficients_at(int offset) const {
    const auto* pairs = reinterpret_cast<const Vector<Coefficients, 2>*>(coefficients);
    return load_shared(pairs + own_column() / 2 + offset / 2).at[offset % 2];
  }
};

template <class T, int kDim>
struct KeyGradientStorage {
  KeyValueTiles<T, kDim> keys;
  QueryTiles<T, kDim> stages[2];
};

// A tile of rows of k and v, or of key_k and key_v, whatever segments and regions they belong to.
struct KeyTile {
  Range rows;
  bool keyframes;

  DIVID_DEVICE Range rows_in(const Segment& segment, Region region) const {
    return (region == kKeys) == keyframes ? rows.overlap(rows_of(segment, region)) : Range::nothing();
  }

  struct Users {
    Range segments;  // No segment outside these reads the tile.
    uint64_t rows;   // One bit for each row that some segment reads.
  };

  DIVID_DEVICE Users find_users(const Layout& layout) const {
    Users users{Range::nothing(), 0};
    for (int index = lane_index(); index < layout.segments; index += kLanes) {
      const Segment segment = load_global(layout.table + index);
#pragma unroll
      for (int region = 0; region < kRegions; ++region) {
        const Range used = rows_in(segment, static_cast<Region>(region));
        if (used.empty()) continue;
        users.segments = users.segments.hull({index, index + 1});
        users.rows |= ~uint64_t{0} >> (kTileRows - (used.stop - used.start)) << (used.start - rows.start);
      }
    }
    return {hull_lanes(users.segments), reduce_lanes(users.rows, 1, kLanes, [](auto a, auto b) { return a | b; })};
  }
};

// A block keeps one KeyTile of one head, and walks through the queries of every segment that reads it. Its products
// are the transposes of those above: a row is a key, and a column a query.
template <class T, int kDim>
DIVID_KERNEL differentiate_keys(const Arguments args) {
  constexpr int kStep = QueryTiles<T, kDim>::kRows;
  const DualAttentionBackwardParams& params = args.params;
  const DualAttentionInputs& in = params.in;
  BlockCoordinates block;
  const int kv_head = block.take(in.shape.kv_heads);
  const bool keyframes = block.rest() >= args.k_tiles;
  const int first_key = (block.rest() - (keyframes ? args.k_tiles : 0)) * kTileRows;
  const KeyTile tile{{first_key, first_key + kTileRows}, keyframes};
  const KeyTile::Users users = tile.find_users(in.layout);

  Accumulator<kDim> k_grad, v_grad;
  if (users.rows != 0) {
    auto& shared = shared_memory<KeyGradientStorage<T, kDim>>();
    const KeyValueHeads<T> heads(in, keyframes, kv_head);
    shared.keys.k.start_copy(heads.k.chosen_rows(first_key, users.rows));
    shared.keys.v.start_copy(heads.v.chosen_rows(first_key, users.rows));
    wait_for_copies();
    sync_threads();  // The keys and values have landed.
    const Operand<T, kDim> keys(shared.keys.k);
    const SharedOperand<T, kDim> values{shared.keys.v};

    // A visit is one region of one segment. The stages keep alternating from one visit to the next.
    int stage = 0;
    const auto segment_of = [&](unsigned visit) { return load_global(in.layout.table + visit / kRegions); };
    const auto region_of = [](unsigned visit) { return static_cast<Region>(visit % kRegions); };
    const auto reads_tile = [&](int visit) { return !tile.rows_in(segment_of(visit), region_of(visit)).empty(); };
    const Range visits{users.segments.start * kRegions, users.segments.stop * kRegions};
    for_each_match(visits, reads_tile, [&](int visit) {
      const Segment segment = segment_of(visit);
      const Region region = region_of(visit);
      const Range used = tile.rows_in(segment, region);
      const FoldedQueries queries(segment, segment.queries, args.grid.group, kv_head);
      const Coefficients* coefficients = args.coefficients_of(region, kv_head, segment.query_start);
      const int first_to_see[2] = {queries.first_to_see(first_key + own_row(0), region, used) - own_column(),
                                   queries.first_to_see(first_key + own_row(1), region, used) - own_column()};
      const int first_row = queries.first_to_see(used.start, region, used);
      shared.stages[stage].start_copy(args, queries, coefficients, first_row);

#pragma unroll 1
      for (int first = first_row; first < queries.rows; first += kStep, stage ^= 1) {
        wait_for_copies();
        sync_threads();  // This stage has landed, and every warp is done with the other.
        if (first + kStep < queries.rows)
          shared.stages[stage ^ 1].start_copy(args, queries, coefficients, first + kStep);
        const QueryTiles<T, kDim>& current = shared.stages[stage];

        Accumulator<kStep> weights = multiply_transposed(keys, current.q);
        Accumulator<kStep> logit_grad = multiply_transposed(values, current.out_grad);
        weights.for_each([&](float& x, int half, int offset) {
          const Coefficients own = current.coefficients_at(offset);
          const float logit = x * (in.shape.scale * kLog2E) - own.lse;
          x = fast_exp2(offset >= first_to_see[half] - first ? logit : -kInfinity);
          logit_grad(half, offset) = x * (logit_grad(half, offset) - own.delta);
        });
        add_product(v_grad, weights, current.out_grad);
        add_product(k_grad, logit_grad, current.q);
      }
    });
  }

  T* k_target = static_cast<T*>(keyframes ? params.key_k_grad : params.k_grad);
  T* v_target = static_cast<T*>(keyframes ? params.key_v_grad : params.v_grad);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = first_key + own_row(half), offset = (row * in.shape.kv_heads + kv_head) * kDim;
    const bool exists = row < (keyframes ? in.key_k.rows : in.k.rows);
    k_grad.store_row_if(exists, half, k_target + offset, in.shape.scale);
    v_grad.store_row_if(exists, half, v_target + offset, 1.f);
  }
}

int tiles_of(const Heads& tensor) { return ceil_div(checked_index("the number of key rows", tensor.rows), kTileRows); }

Arguments plan(const DualAttentionBackwardParams& params, int multiprocessors, Workspace& workspace) {
  const DualAttentionInputs& in = params.in;
  checked_index("segments x regions", product({in.layout.segments, kRegions}));
  const SplitGrid grid = SplitGrid::for_attention(in.layout, in.shape, multiprocessors);
  const int64_t rows = int64_t{in.layout.total_queries} * in.shape.heads;
  auto* coefficients = workspace.take<Coefficients>({kText + 1, rows});
  auto* split_q_grad = workspace.take<float>({rows, grid.splits.count, in.shape.head_dim});
  return {params, grid, rows, tiles_of(in.k), coefficients, split_q_grad};
}

template <class T, int kDim>
struct DualAttentionBackward {
  static void run(const Arguments& args, const Launch& launch) {
    const DualAttentionInputs& in = args.params.in;
    const int64_t sum_blocks = ceil_div(args.rows * kDim, 4 * kThreads);
    const int64_t key_blocks = product({args.k_tiles + tiles_of(in.key_k), in.shape.kv_heads});
    constexpr size_t kQueryBytes = sizeof(KeyValueTiles<T, kDim>[2]), kKeyBytes = sizeof(KeyGradientStorage<T, kDim>);
    start("find_coefficients", find_coefficients<T, kDim>, in.layout.total_queries, sizeof(float[kWarps]), launch,
          args);
    start("differentiate_queries", differentiate_queries<T, kDim>, args.grid.blocks(), kQueryBytes, launch, args);
    start("sum_query_gradients", sum_query_gradients<T, kDim>, sum_blocks, 0, launch, args);
    start("differentiate_keys", differentiate_keys<T, kDim>, key_blocks, kKeyBytes, launch, args);
  }
};

}  // namespace
}  // namespace divid::gpu

template <>
size_t divid::workspace_bytes<divid::Cuda>(const DualAttentionBackwardParams& params, int32_t workers) {
  gpu::Workspace workspace;
  gpu::plan(params, workers, workspace);
  return workspace.bytes();
}

template <>
void divid::run<divid::Cuda>(const DualAttentionBackwardParams& params, const Launch& launch) {
  gpu::Workspace workspace(launch.workspace);
  gpu::dispatch<gpu::DualAttentionBackward>(params.in.shape, gpu::plan(params, launch.workers, workspace), launch);
}
