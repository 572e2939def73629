// Attention of a block of queries on some keys, left unnormalised so that the parts of a softmax can be merged.
#pragma once

#include "cpu/simd/softmax.h"

namespace divid::cpu::DIVID_ISA {

constexpr int kMaxBlockRows = 384;
constexpr int kFewRows = std::max(kLanes, 8) - 1;

// Some folded rows, and the keys that they see.
struct Block {
  int64_t first_row;
  int rows;
  const Heads *k, *v;
  Span spans[2];
};

// For each folded row: its largest logit, the sum of 2^(logit - largest), and the sum of those weights times V.
struct Part {
  float *largest, *sum;
  Matrix<float> out;
  int64_t rows_per_head;

  Part from(int64_t kv_head, int64_t row) const {
    const int64_t at = kv_head * rows_per_head + row;
    return {largest + at, sum + at, out.from(at), rows_per_head};
  }
};

// One K/V head of a block of up to kMaxBlockRows rows.
void attend_many_rows(const DualAttentionInputs& in, const Block& block, int kv_head, const Part& part, float* scratch);

constexpr int64_t many_rows_scratch(int rows, int dim) {
  return 2 * (round_up(rows, kPanel) * dim + kKeyTile * padded(dim));
}

// Every K/V head of a block of up to kFewRows rows.
void attend_few_rows(const DualAttentionInputs& in, const Block& block, const Part& part, float* scratch);

constexpr int64_t few_rows_scratch(int64_t kv_heads, int dim) { return kv_heads * kFewRows * (dim + kLanes); }

}  // namespace divid::cpu::DIVID_ISA
