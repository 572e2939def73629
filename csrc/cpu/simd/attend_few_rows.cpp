// Memory bounds a step of decoding, which has too few rows to fill the lanes. So head_dim lies across the lanes, and
// K and V are read once, in place, all heads of a tile together.
#include "cpu/simd/attend.h"

namespace divid::cpu::DIVID_ISA {
namespace {

constexpr int kKeys = 32;

// Fetches the next tile of K and V while this one is multiplied: a little at each step of the innermost loops, in the
// order of its addresses. Fetching in bursts, or one head at a time, gets half the bandwidth.
struct StreamAhead {
  uintptr_t k, v, bytes_per_step;

  DIVID_INLINE void each_block() {}

  DIVID_INLINE void each_step() {
    __builtin_prefetch(reinterpret_cast<const void*>(k += bytes_per_step));
    __builtin_prefetch(reinterpret_cast<const void*>(v += bytes_per_step));
  }
};

// The share of a tile that one head fetches: the next stretch of it if the heads interleave, or else its own rows.
template <class T>
uintptr_t share_of_tile(const Heads& tensor, const AttentionShape& shape, int64_t kv_head, int64_t start) {
  const bool interleaved = tensor.row_stride == int64_t{shape.kv_heads} * shape.head_dim;
  const int64_t offset =
      start * tensor.row_stride + kv_head * (interleaved ? kKeys * shape.head_dim : tensor.head_stride);
  return reinterpret_cast<uintptr_t>(tensor.data) + offset * sizeof(T);
}

// logits [kRows, keys] = queries * k', four keys at a time. Up to three logits past `keys` are written too.
template <int kRows, class T>
__attribute__((noinline)) void dot_keys(Matrix<const float> queries, Matrix<const T> k, Matrix<float> logits, int keys,
                                        int dim, StreamAhead& ahead) {
  StreamAhead in_registers = ahead;
  for (int first = 0; first < keys; first += 4) {
    const T* four[4];
    DIVID_UNROLL
    for (int key = 0; key < 4; ++key) four[key] = k[std::min(first + key, keys - 1)];
    Vec sums[kRows][4] = {};
    for (int64_t d = 0; d < dim; d += kLanes) {
      in_registers.each_step();
      Vec query[kRows];
      DIVID_UNROLL
      for (int row = 0; row < kRows; ++row) query[row] = load(queries[row] + d);
      DIVID_UNROLL
      for (int key = 0; key < 4; ++key) {
        const Vec value = load(four[key] + d);
        DIVID_UNROLL
        for (int row = 0; row < kRows; ++row) sums[row][key] += query[row] * value;
      }
    }
    DIVID_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec dots = sum_lanes<4>(fold<2>(fold<1>(sums[row][0], sums[row][1]), fold<1>(sums[row][2], sums[row][3])));
      std::memcpy(logits[row] + first, &dots, 4 * sizeof(float));
    }
  }
  ahead = in_registers;
}

// Turns one row's logits into weights. `sums` holds a partial sum in each lane.
DIVID_INLINE void update_softmax(float* weights, int visible, float& largest, float* sums, float* out, int dim) {
  const Matrix<float> logits{weights, kLanes};
  if (visible < kKeys) std::fill(weights + std::max(visible, 0), weights + kKeys, -kInfinity);
  const Vec now = max_lanes(column_max(logits, kKeys / kLanes, splat(largest)));
  if (now[0] != largest) {
    const Vec shrink = exp2(std::exchange(largest, now[0]) - now);
    store(sums, load(sums) * shrink);
    copy_row(out, out, dim, shrink[0]);
  }
  store(sums, load(sums) + exponentiate(logits, kKeys / kLanes, now));
}

template <class T>
void attend(const DualAttentionInputs& in, const Block& block, const Part& part, float* scratch) {
  const int dim = in.shape.head_dim, kv_heads = in.shape.kv_heads, group = in.shape.heads / kv_heads, rows = block.rows;
  const Matrix<float> all_queries{scratch, dim}, all_sums{all_queries[int64_t{kv_heads} * rows], kLanes};
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    const Folded<const T> q{in.q, group, kv_head};
    const Part state = part.from(kv_head, block.first_row);
    for (int64_t row = 0, at = int64_t{kv_head} * rows; row < rows; ++row, ++at) {
      copy_row(q[block.first_row + row], all_queries[at], dim, in.shape.scale * kLog2E);
      store(all_sums[at], Vec{});
      std::fill_n(state.out[row], dim, 0);
      state.largest[row] = kNoLogit;
    }
  }

  alignas(64) float weight_memory[kFewRows * kKeys];
  const Matrix<float> weights{weight_memory, kKeys};
  const int steps_per_tile = ceil_div(rows, 3) * kKeys / 4 * dim / kLanes + kKeys * multiply_blocks(rows, dim);
  const uintptr_t bytes_per_step = std::min<int64_t>(64, ceil_div(kKeys * dim * sizeof(T), steps_per_tile));
  for (const Span& span : block.spans) {
    int stops[kFewRows];
    for (int row = 0; row < rows; ++row) stops[row] = span.stop_for((block.first_row + row) / group);
    for (int start = span.start; start < stops[rows - 1]; start += kKeys) {
      const int keys = std::min(kKeys, stops[rows - 1] - start);
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
        const auto k = head_of<T>(*block.k, kv_head).from(start), v = head_of<T>(*block.v, kv_head).from(start);
        const auto queries = all_queries.from(kv_head * rows), sums = all_sums.from(kv_head * rows);
        const Part state = part.from(kv_head, block.first_row);
        StreamAhead ahead{share_of_tile<T>(*block.k, in.shape, kv_head, start + kKeys),
                          share_of_tile<T>(*block.v, in.shape, kv_head, start + kKeys), bytes_per_step};
        for (int row = 0; row < rows; row += 3) {
          const auto dot = rows - row == 1 ? dot_keys<1, T> : rows - row == 2 ? dot_keys<2, T> : dot_keys<3, T>;
          dot(queries.from(row), k, weights.from(row), keys, dim, ahead);
        }
        for (int row = 0; row < rows; ++row) {
          update_softmax(weights[row], stops[row] - start, state.largest[row], sums[row], state.out[row], dim);
        }
        multiply(plain(weights), v, state.out, rows, dim, keys, Write::kAdd, ahead);
      }
    }
  }

  for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    float* sums = part.from(kv_head, block.first_row).sum;
    for (int row = 0; row < rows; ++row) sums[row] = sum_lanes(load(all_sums[kv_head * rows + row]))[0];
  }
}

}  // namespace

void attend_few_rows(const DualAttentionInputs& in, const Block& block, const Part& part, float* scratch) {
  with_element(in.shape.dtype, [&](auto element) { attend<decltype(element)>(in, block, part, scratch); });
}

}  // namespace divid::cpu::DIVID_ISA
