// Attention of a block of queries on some keys, left unnormalised so that the parts of a softmax can be merged.
#pragma once

#include "cpu/simd/softmax.h"

namespace divid::cpu::DIVID_ISA {

constexpr int kMaxBlockRows = 384;

// What a block reads.
template <class T>
struct Block {
  Folded<const T> q;
  int64_t first_row;
  int rows, dim;
  float scale;  // Gives logits in base 2.
  Matrix<const T> k, v;
  Span spans[2];

  int stop_for(const Span& span, int row) const { return span.stop_for((first_row + row) / q.group); }
};

// For each row: its largest logit, the sum of 2^(logit - largest), and the sum of those weights times V.
struct Part {
  float *largest, *sum;
  Matrix<float> out;

  Part from(int64_t row) const { return {largest + row, sum + row, out.from(row)}; }
};

constexpr int64_t scratch_floats(int rows, int dim) {
  return 2 * (round_up(rows, kPanel) * dim + kKeyTile * padded(dim));
}

// Queries across the lanes. Each tile of K and V is widened once and serves every panel.
template <class T>
void attend_many_rows(const Block<T>& block, const Part& part, float* scratch) {
  const int dim = block.dim, panel_floats = round_up(block.rows, kPanel) * dim;
  float *queries = scratch, *outs = queries + panel_floats;
  float *k_buffer = outs + panel_floats, *v_buffer = k_buffer + kKeyTile * padded(dim);
  alignas(64) float largest[kMaxBlockRows], sums[kMaxBlockRows], weight_memory[kKeyTile * kPanel];
  const Matrix<float> weights{weight_memory, kPanel};
  pack_panels(block.q, block.first_row, block.rows, dim, block.scale, queries);
  std::fill_n(outs, panel_floats, 0);
  std::fill_n(largest, round_up(block.rows, kLanes), kNoLogit);
  std::fill_n(sums, round_up(block.rows, kLanes), 0);

  for (const Span& span : block.spans) {
    const int stop = block.stop_for(span, block.rows - 1);
    for (int start = span.start; start < stop; start += kKeyTile) {
      const int tile_keys = std::min(kKeyTile, stop - start);
      const auto k = load_tile(block.k.from(start), tile_keys, dim, k_buffer);
      const auto v = load_tile(block.v.from(start), tile_keys, dim, v_buffer);
      for (int row = 0; row < block.rows; row += kPanel) {
        const int rows = std::min(kPanel, block.rows - row), columns = round_up(rows, kLanes);
        const int keys = std::min(tile_keys, block.stop_for(span, row + rows - 1) - start);
        if (keys <= 0) continue;
        const Corner corner{start, block.first_row + row};
        causal_logits(k, panel_at(queries, row, dim), weights, keys, columns, dim, span, corner, block.q.group);
        const auto out = panel_at(outs, row, dim);
        for (int column = 0; column < columns; column += kLanes) {
          const Vec before = load(largest + row + column), now = column_max(weights.from(0, column), keys, before);
          const Vec shrink = exp2(before - now), added = exponentiate(weights.from(0, column), keys, now);
          store(largest + row + column, now);
          store(sums + row + column, load(sums + row + column) * shrink + added);
          if (max_lanes(now - before)[0] == 0) continue;
          for (int d = 0; d < dim; ++d) store(out[d] + column, load(out[d] + column) * shrink);
        }
        multiply(transposed(v), weights, out, dim, columns, keys, Write::kAdd);
      }
    }
  }
  std::copy_n(largest, block.rows, part.largest);
  std::copy_n(sums, block.rows, part.sum);
  unpack_panels(outs, block.rows, dim, 1, part.out, 0);
}

// A step of decoding has too few rows to fill the lanes, and is bound by memory. So head_dim goes across the lanes,
// and K and V are read once, in place.
constexpr int kFewRows = std::max(kLanes, 8) - 1;
constexpr int kFewRowsKeyTile = 32;

// logits [kRows, 4] = queries * four keys.
template <int kRows, class T>
DIVID_INLINE void dot_four_keys(Matrix<const float> queries, const T* const (&keys)[4], int dim, Matrix<float> logits) {
  Vec sums[kRows][4] = {};
  for (int d = 0; d < dim; d += kLanes) {
    Vec query[kRows];
    DIVID_UNROLL
    for (int row = 0; row < kRows; ++row) query[row] = load(queries[row] + d);
    DIVID_UNROLL
    for (int key = 0; key < 4; ++key) {
      const Vec value = load(keys[key] + d);
      DIVID_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][key] += query[row] * value;
    }
  }
  DIVID_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Vec four = sum_lanes<4>(fold<2>(fold<1>(sums[row][0], sums[row][1]), fold<1>(sums[row][2], sums[row][3])));
    std::memcpy(logits[row], &four, 4 * sizeof(float));
  }
}

template <class T>
DIVID_INLINE void prefetch_row(const T* row, int dim) {
  for (int d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch(row + d, 0, 2);
}

template <class T>
void attend_few_rows(const Block<T>& block, const Part& part, float* scratch) {
  const int dim = block.dim, rows = block.rows;
  alignas(64) float weight_memory[kFewRows * kFewRowsKeyTile] = {};
  const Matrix<float> queries{scratch, dim}, outs{scratch + rows * dim, dim}, weights{weight_memory, kFewRowsKeyTile};
  Vec largest[kFewRows], sums[kFewRows];
  for (int row = 0; row < rows; ++row) {
    copy_row(block.q[block.first_row + row], queries[row], dim, block.scale);
    std::fill_n(outs[row], dim, 0);
    largest[row] = splat(kNoLogit);
    sums[row] = Vec{};
  }

  for (const Span& span : block.spans) {
    int stops[kFewRows];
    for (int row = 0; row < rows; ++row) stops[row] = block.stop_for(span, row);
    const int stop = stops[rows - 1];
    for (int start = span.start; start < stop; start += kFewRowsKeyTile) {
      const int keys = std::min(kFewRowsKeyTile, stop - start);
      for (int key = 0; key < keys; key += 4) {
        const T* four[4];
        for (int i = 0; i < 4; ++i) {
          const int at = std::min(start + key + i, stop - 1);
          four[i] = block.k[at];
          prefetch_row(block.v[at], dim);
          prefetch_row(block.k[std::min(at + 16, stop - 1)], dim);
        }
        int row = 0;
        for (; row + 3 <= rows; row += 3) dot_four_keys<3>(queries.from(row), four, dim, weights.from(row, key));
        if (rows - row == 2) dot_four_keys<2>(queries.from(row), four, dim, weights.from(row, key));
        if (rows - row == 1) dot_four_keys<1>(queries.from(row), four, dim, weights.from(row, key));
      }
      for (int row = 0; row < rows; ++row) {
        constexpr int kVectors = kFewRowsKeyTile / kLanes;
        const Matrix<float> logits{weights[row], kLanes};
        const int visible = std::max(0, stops[row] - start);
        if (visible < kFewRowsKeyTile) std::fill(weights[row] + visible, weights[row + 1], -kInfinity);
        const Vec before = std::exchange(largest[row], max_lanes(column_max(logits, kVectors, largest[row])));
        if (largest[row][0] != before[0]) {
          const Vec shrink = exp2(before - largest[row]);
          sums[row] *= shrink;
          copy_row(outs[row], outs[row], dim, shrink[0]);
        }
        sums[row] += exponentiate(logits, kVectors, largest[row]);
      }
      multiply(plain(weights), block.v.from(start), outs, rows, dim, keys, Write::kAdd);
    }
  }
  for (int row = 0; row < rows; ++row) {
    part.largest[row] = largest[row][0];
    part.sum[row] = sum_lanes(sums[row])[0];
    copy_row(outs[row], part.out[row], dim);
  }
}

template <class T>
void attend(const Block<T>& block, const Part& part, float* scratch) {
  block.rows <= kFewRows ? attend_few_rows(block, part, scratch) : attend_many_rows(block, part, scratch);
}

}  // namespace divid::cpu::DIVID_ISA
