// What Python hands to a kernel: pointers, strides and sizes. Python has checked and allocated all of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace divid {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };

// One row of a layout's table. Each pair is a half-open range.
struct Segment {
  int32_t lead_start, lead_stop;      // rows of k and v
  int32_t video_start, video_stop;    // rows of k and v
  int32_t text_start, text_stop;      // rows of k and v; text_stop grows while decoding
  int32_t keys_start, keys_stop;      // rows of key_k and key_v
  int32_t frames_start, frames_stop;  // rows of features
  int32_t query_start, queries;       // rows of q: they are the last `queries` text rows
  int32_t voters;                     // the first `voters` queries vote
};

// The table lives on the kernel's device. The other fields bound it and stay fixed while the text grows, so grids,
// splits and workspaces that depend on them alone serve every step of decoding.
struct Layout {
  const Segment* table;
  int32_t segments, total_queries;
  int32_t max_queries, max_voters, max_lead, max_video, max_text, max_keys, max_frames;
};

// A tensor [rows, heads, head_dim]. The last axis is contiguous, and on a GPU every row of every head starts on 16
// bytes. Strides count elements.
struct Heads {
  void* data;
  int64_t rows, row_stride, head_stride;
};

// Where a call runs.
struct Launch {
  void* workspace;  // workspace_bytes(params) bytes that hold anything, aligned to 64
  void* stream;     // CUDA: the stream, on the current device
  int32_t workers;  // CPU: threads. CUDA: multiprocessors.
};

struct AttentionShape {
  DType dtype;
  int32_t heads, kv_heads, head_dim;
  float scale;
};

struct FrameScoresParams {
  Layout layout;
  AttentionShape shape;
  Heads q, k;
  const int32_t* frame_of_row;  // [k.rows]; may hold any value
  float* scores;                // out: [segments, max_frames], -inf past a segment's frames
};

// A frame is `frame_bytes` of any type and alignment, in contiguous runs of `run_bytes`.
struct SelectKeyframesParams {
  Layout layout;
  int32_t top_k;
  const float* scores;  // [segments, max_frames]
  const void* features;
  int64_t frame_bytes, frame_stride_bytes, run_bytes, run_stride_bytes;
  int64_t selected;  // the sum over segments of min(top_k, frames)
  int64_t* indices;  // out: [selected]
  void* keyframes;   // out: [selected, frame_bytes]
};

struct SelectKeyframesBackwardParams {
  DType dtype;
  int64_t frames, frame_elements, selected;
  const int64_t* indices;      // [selected]
  const void* keyframes_grad;  // [selected, frame_elements]
  void* features_grad;         // out: [frames, frame_elements], zero for a frame that nobody chose
};

// [queries, 2], temporal first; one of a pair may be -inf.
struct RouterLogits {
  const void* data;
  DType dtype;
  int64_t query_stride, branch_stride;
};

struct DualAttentionInputs {
  Layout layout;
  AttentionShape shape;
  Heads q, k, v, key_k, key_v;
  RouterLogits router_logits;
};

struct DualAttentionParams {
  DualAttentionInputs in;
  void* out;  // out: [queries, heads, head_dim]
  // What the backward pass needs of each branch; both are null when there will be none.
  float* branch_out;  // out: [2, queries, heads, head_dim]
  float* branch_lse;  // out: [2, queries, heads], in whatever base the back end's own backward pass reads
};

// The gradients are contiguous and uninitialised: the kernel writes every element, zero on rows in no range.
struct DualAttentionBackwardParams {
  DualAttentionInputs in;
  Heads out_grad;
  const float* branch_out;
  const float* branch_lse;
  void *q_grad, *k_grad, *v_grad, *key_k_grad, *key_v_grad;
  float* router_grad;  // [queries, 2]
};

// The steps between a decoder layer's products. They round wherever the same formula in PyTorch would, and their
// outputs are contiguous.

// A tensor [rows, heads, width] of any alignment, whose last axis is contiguous. Strides count elements.
struct Rows {
  void* data;
  int64_t row_stride, head_stride;
};

struct RowsShape {
  DType dtype;
  int64_t rows;
  int32_t heads, width;
};

struct AddRmsNormParams {
  RowsShape shape;
  Rows x, residual;  // With no residual, its data and `sum` are null.
  const void* weight;
  float eps;
  void *normed, *sum;  // out
};

struct SwiGluParams {
  RowsShape shape;
  Rows gate, up;
  void* out;
};

// With no K/V heads it only rotates q.
struct RotateParams {
  RowsShape shape;    // Of q, whose rows are the last ones.
  int64_t rows;       // Of cos, sin, k, v and slots.
  DType angle_dtype;  // That of q, or float32.
  Rows q, cos, sin;
  void* out;
  int32_t kv_heads;
  Rows k, v, all_k, all_v;
  const int64_t* slots;  // The kernel checks them against `capacity`, the rows of all_k and all_v.
  int64_t capacity;
};

// The int8 kernels, which only the CPU has. All their tensors are contiguous float32.

enum class Activation : int { kNone, kGelu, kGeluTanh, kQuickGelu };

struct LayerNorm {
  const float *weight, *bias;  // Both are null where there is no norm.
  float eps;
};

struct Int8Layer {
  float* blocks;  // [ceil(outputs / 64), ceil(inputs / 128)] signed blocks, as cpu/int8/blocks.h lays them out
  const float* bias;
  int32_t outputs, inputs;
};

struct Int8QuantizeParams {
  const float* weight;  // [outputs, inputs]
  int32_t outputs, inputs;
  float* blocks;  // out
};

// out = activation(layer(norm(x))) + residual
struct Int8LinearParams {
  int64_t rows;
  const float* x;
  LayerNorm norm;
  Int8Layer layer;
  Activation activation;
  const float* residual;  // may be null
  float* out;
};

// One pre-norm transformer layer. Each frame's tokens attend to each other.
struct Int8BlockParams {
  int64_t frames;
  int32_t tokens, heads;
  const float* x;  // [frames, tokens, width]
  LayerNorm norm1, norm2;
  Int8Layer qkv, attention_out, fc1, fc2;
  Activation activation;
  float* out;
};

// out = silu(gate(x)) * layer(x) + residual
struct Int8Output {
  Int8Layer layer, gate;  // With no gate, its blocks are null. So may a bias be.
  const float* residual;  // may be null, or `out` itself
  float* out;
};

// Some of the LLM's layers on one input. There is at least one row and one output.
struct Int8ProductsParams {
  int64_t rows;
  const float* x;
  std::vector<Int8Output> outputs;
};

// A float layer with a few outputs, in which a token's result depends on that token alone.
struct RouteParams {
  int64_t rows;
  int32_t inputs, outputs;
  const float *x, *weight, *bias;
  float* out;
};

struct DecodeLayer {
  const float *input_norm, *post_attention_norm;
  const float *q_norm, *k_norm;              // may be null
  const float *router_weight, *router_bias;  // Both are null in a layer that has the temporal branch alone.
  Int8Layer q, k, v, o, gate, up, down;
};

struct DecodeKeys {
  Heads k, v, key_k, key_v;
};

// The sequences on one KV cache, with one query each.
struct DecodeCache {
  Layout layout;
  const int64_t* slots;
  DType dtype;
  std::vector<DecodeKeys> layers;
};

// The tokens of all caches in turn, through all layers.
struct DecodeStepParams {
  int64_t tokens;
  int32_t width, heads, kv_heads, head_dim;
  float scale, eps;
  std::vector<DecodeLayer> layers;
  std::vector<DecodeCache> caches;
  float *cos, *sin;  // [tokens, head_dim]
  float* hidden;     // in and out: [tokens, width]
};

}  // namespace divid
