// The memory that each call may touch, as csrc/params.h describes it.
#pragma once

#include "device.h"
#include "params.h"

namespace divid::emulator {

using Buffers = std::vector<Buffer>;

inline int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

inline Buffer input(const void* start, int64_t bytes) { return {start, start ? bytes : 0, true, false}; }
inline Buffer output(void* start, int64_t bytes) { return {start, start ? bytes : 0, false, true}; }
inline Buffer input(const Layout& layout) { return input(layout.table, layout.segments * sizeof(Segment)); }

inline Buffer input(const Heads& x, int heads, const AttentionShape& shape) {
  const int64_t elements = (x.rows - 1) * x.row_stride + (heads - 1) * x.head_stride + shape.head_dim;
  return input(x.data, x.rows > 0 ? elements * size_of(shape.dtype) : 0);
}

inline Buffers buffers_of(const FrameScoresParams& p) {
  return {input(p.k, p.shape.kv_heads, p.shape), input(p.q, p.shape.heads, p.shape), input(p.layout),
          input(p.frame_of_row, 4 * p.k.rows), output(p.scores, int64_t{4} * p.layout.segments * p.layout.max_frames)};
}

inline Buffers buffers_of(const SelectKeyframesParams& p) {
  int64_t frames = 0;
  for (int i = 0; i < p.layout.segments; ++i) frames = std::max<int64_t>(frames, p.layout.table[i].frames_stop);
  return {input(p.features, frames > 0 ? (frames - 1) * p.frame_stride_bytes + p.frame_bytes : 0),
          output(p.keyframes, p.selected * p.frame_bytes), output(p.indices, 8 * p.selected), input(p.layout),
          input(p.scores, int64_t{4} * p.layout.segments * p.layout.max_frames)};
}

inline Buffers buffers_of(const SelectKeyframesBackwardParams& p) {
  const int64_t frame_bytes = p.frame_elements * size_of(p.dtype);
  return {input(p.indices, 8 * p.selected), input(p.keyframes_grad, p.selected * frame_bytes),
          output(p.features_grad, p.frames * frame_bytes)};
}

inline Buffers buffers_of(const DualAttentionInputs& in, std::initializer_list<Buffer> others) {
  Buffers all{input(in.q, in.shape.heads, in.shape), input(in.layout), input(in.router_logits, 8 * in.q.rows)};
  for (const Heads& x : {in.k, in.v, in.key_k, in.key_v}) all.push_back(input(x, in.shape.kv_heads, in.shape));
  all.insert(all.end(), others);
  return all;
}

inline Buffers buffers_of(const DualAttentionParams& p) {
  const AttentionShape& shape = p.in.shape;
  const int64_t rows = p.in.q.rows * shape.heads;
  return buffers_of(p.in, {output(p.out, rows * shape.head_dim * size_of(shape.dtype)),
                           output(p.branch_out, 8 * rows * shape.head_dim), output(p.branch_lse, 8 * rows)});
}

inline Buffers buffers_of(const DualAttentionBackwardParams& p) {
  const AttentionShape& shape = p.in.shape;
  const int64_t rows = p.in.q.rows * shape.heads, head_bytes = shape.head_dim * size_of(shape.dtype);
  const int64_t k_bytes = p.in.k.rows * shape.kv_heads * head_bytes;
  const int64_t key_bytes = p.in.key_k.rows * shape.kv_heads * head_bytes;
  return buffers_of(p.in, {input(p.out_grad, shape.heads, shape), input(p.branch_out, 8 * rows * shape.head_dim),
                           input(p.branch_lse, 8 * rows), output(p.q_grad, rows * head_bytes),
                           output(p.k_grad, k_bytes), output(p.v_grad, k_bytes), output(p.key_k_grad, key_bytes),
                           output(p.key_v_grad, key_bytes), output(p.router_grad, 8 * p.in.q.rows)});
}

}  // namespace divid::emulator
