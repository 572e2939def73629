// Runs the CPU kernels with no Python around them, so that they can be sanitized or built for another processor.
// It reads cases of the kind that its argument names from stdin and writes results to stdout, in the order that
// test_cpu_builds.py sets. Each tensor gets an allocation of exactly its size, and outputs and workspaces start as NaN.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <string>

#include "backend.h"

using namespace divid;

class Buffer {
 public:
  explicit Buffer(size_t bytes) : bytes_(bytes) {
    if (bytes == 0) return;  // An empty tensor's pointer is null.
    if (posix_memalign(&data_, 64, bytes)) std::abort();
    std::memset(data_, 0xff, bytes);
  }
  Buffer() : Buffer(read_size()) {
    if (bytes_ && std::fread(data_, bytes_, 1, stdin) != 1) std::abort();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }

  template <class T>
  operator T*() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  static uint64_t read_size() {
    uint64_t bytes;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
    return bytes;
  }

  void* data_ = nullptr;
  size_t bytes_;
};

struct Sizes {
  int32_t bounds[9], dtype, heads, kv_heads, head_dim, top_k, selected, frames, frame_elements, workers;
};

template <class Params>
void launch(const Params& params, int workers) {
  const Buffer workspace(workspace_bytes<Cpu>(params, workers));
  run<Cpu>(params, {workspace, nullptr, workers});
}

void write(std::initializer_list<const Buffer*> results) {
  for (const Buffer* result : results) {
    if (result->bytes()) std::fwrite(*result, result->bytes(), 1, stdout);
  }
}

void run_attention() {
  const Buffer header, table, q, k, v, key_k, key_v, router, out_grad, frame_of_row, given, features, keyframes_grad;
  const Sizes& n = *static_cast<Sizes*>(header);
  const int32_t* b = n.bounds;
  const Layout layout{table, b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7], b[8]};
  const AttentionShape shape{DType(n.dtype), n.heads, n.kv_heads, n.head_dim, 1 / std::sqrt(float(n.head_dim))};
  const int64_t element = shape.dtype == DType::kFloat32 ? 4 : 2, frame_bytes = n.frame_elements * element;
  const auto heads = [&](const Buffer& x, int64_t count) {
    return Heads{x, int64_t(x.bytes()) / element / count / n.head_dim, count * n.head_dim, n.head_dim};
  };
  const DualAttentionInputs in{layout,
                               shape,
                               heads(q, n.heads),
                               heads(k, n.kv_heads),
                               heads(v, n.kv_heads),
                               heads(key_k, n.kv_heads),
                               heads(key_v, n.kv_heads),
                               {router, DType::kFloat32, 2, 1}};

  const Buffer scores(given.bytes()), indices(8 * n.selected), keyframes(keyframes_grad.bytes()),
      features_grad(features.bytes());
  const Buffer out(q.bytes()), branch_out(q.bytes() / element * 8), branch_lse(branch_out.bytes() / n.head_dim);
  const Buffer q_grad(q.bytes()), k_grad(k.bytes()), v_grad(v.bytes()), key_k_grad(key_k.bytes()),
      key_v_grad(key_v.bytes()), router_grad(router.bytes());
  launch(FrameScoresParams{layout, shape, in.q, in.k, frame_of_row, scores}, n.workers);
  launch(SelectKeyframesParams{layout, n.top_k, given, features, frame_bytes, frame_bytes, frame_bytes, frame_bytes,
                               n.selected, indices, keyframes},
         n.workers);
  launch(SelectKeyframesBackwardParams{shape.dtype, n.frames, n.frame_elements, n.selected, indices, keyframes_grad,
                                       features_grad},
         n.workers);
  launch(DualAttentionParams{in, out, branch_out, branch_lse}, n.workers);
  launch(DualAttentionBackwardParams{in, heads(out_grad, n.heads), branch_out, branch_lse, q_grad, k_grad, v_grad,
                                     key_k_grad, key_v_grad, router_grad},
         n.workers);
  write({&scores, &indices, &keyframes, &features_grad, &out, &q_grad, &k_grad, &v_grad, &key_k_grad, &key_v_grad,
         &router_grad});
}

void run_fused() {
  const Buffer header, x, residual, weight, gate, up, q, k, v, cos, sin, slots, all_k, all_v;
  struct Header {
    DType dtype, angle_dtype;
    int32_t rows, width, heads, kv_heads, head_dim, capacity;
  } n = *static_cast<Header*>(header);
  const Buffer normed(x.bytes()), sum(x.bytes()), gated(x.bytes()), rotated(q.bytes());
  const RowsShape shape{n.dtype, n.rows, 1, n.width};
  const auto rows = [&](const Buffer& data) { return Rows{data, n.width, 0}; };
  const auto heads = [&](const Buffer& data, int count) { return Rows{data, count * n.head_dim, n.head_dim}; };
  launch(AddRmsNormParams{shape, rows(x), rows(residual), weight, 1e-6f, normed, sum}, 2);
  launch(SwiGluParams{shape, rows(gate), rows(up), gated}, 2);
  launch(RotateParams{{n.dtype, n.rows, n.heads, n.head_dim},
                      n.rows,
                      n.angle_dtype,
                      heads(q, n.heads),
                      heads(cos, 1),
                      heads(sin, 1),
                      rotated,
                      n.kv_heads,
                      heads(k, n.kv_heads),
                      heads(v, n.kv_heads),
                      heads(all_k, n.kv_heads),
                      heads(all_v, n.kv_heads),
                      slots,
                      n.capacity},
         2);
  write({&normed, &sum, &gated, &rotated, &all_k, &all_v});
}

struct QuantizedLayer {
  const Buffer weight, bias;
  const int32_t outputs = bias.bytes() / 4, inputs = weight.bytes() / bias.bytes();
  const Buffer blocks{size_t((outputs + 63) / 64 * ((inputs + 127) / 128) * 34 * 64 * 4)};

  QuantizedLayer() { launch(Int8QuantizeParams{weight, outputs, inputs, blocks}, 2); }
  operator Int8Layer() const { return {blocks, bias, outputs, inputs}; }
};

void run_int8_linear() {
  const Buffer x;
  const QuantizedLayer layer;
  const int64_t rows = x.bytes() / 4 / layer.inputs;
  const Buffer out(rows * layer.bias.bytes());
  launch(Int8LinearParams{rows, x, {}, layer, Activation::kNone, nullptr, out}, 2);
  const Buffer by_token(out.bytes());
  launch(Int8ProductsParams{rows, x, {{layer, {}, nullptr, by_token}}}, 2);
  write({&out, &by_token});
}

void run_int8_block() {
  const Buffer header, x, gain1, bias1, gain2, bias2;
  const QuantizedLayer qkv, mix, fc1, fc2;
  const int32_t* n = header;
  const Buffer out(x.bytes());
  launch(
      Int8BlockParams{
          n[0], n[1], n[2], x, {gain1, bias1, 1e-6f}, {gain2, bias2, 0.1f}, qkv, mix, fc1, fc2, Activation::kGelu, out},
      2);
  write({&out});
}

int main(int, char** arguments) {
  for (const std::string kind = arguments[1];;) {
    if (kind == "attention") run_attention();
    if (kind == "fused") run_fused();
    if (kind == "int8_linear") run_int8_linear();
    if (kind == "int8_block") run_int8_block();
  }
}
