// One token of each sequence through every layer of an int8 LLM. It calls the kernels that a layer calls from Python,
// in the same order, so the two give the same bits.
#include <algorithm>
#include <cmath>

#include "backend.h"
#include "cpu/workspace.h"

namespace divid {
namespace {

using cpu::Workspace;

// With no memory it runs nothing, and only finds how much its kernels need.
class Step {
 public:
  Step(const DecodeStepParams& p, void* memory, int32_t workers) : p_(p), workspace_(memory), workers_(workers) {}

  void add_layer(size_t index) {
    const DecodeLayer& layer = p_.layers[index];
    norm(p_.hidden, nullptr, layer.input_norm, 1, p_.width, x_);
    call(Int8ProductsParams{p_.tokens, x_, {product(layer.q, q_), product(layer.k, k_), product(layer.v, v_)}});
    if (layer.q_norm) norm(q_, nullptr, layer.q_norm, p_.heads, p_.head_dim, q_);
    if (layer.k_norm) norm(k_, nullptr, layer.k_norm, p_.kv_heads, p_.head_dim, k_);
    route(layer);
    int64_t first = 0;
    for (const DecodeCache& cache : p_.caches) {
      attend(cache, cache.layers[index], first);
      first += cache.layout.total_queries;
    }
    call(Int8ProductsParams{p_.tokens, q_, {product(layer.o, x_)}});
    norm(p_.hidden, x_, layer.post_attention_norm, 1, p_.width, x_);
    call(Int8ProductsParams{p_.tokens, x_, {{layer.up, layer.gate, nullptr, inner_}}});
    call(Int8ProductsParams{p_.tokens, inner_, {{layer.down, {}, p_.hidden, p_.hidden}}});
  }

  size_t bytes() const { return workspace_.bytes() + scratch_bytes_; }

 private:
  static Int8Output product(const Int8Layer& layer, float* out) { return {layer, {}, nullptr, out}; }

  template <class Params>
  void call(const Params& params) {
    if (scratch_) return run<Cpu>(params, {scratch_, nullptr, workers_});
    scratch_bytes_ = std::max(scratch_bytes_, workspace_bytes<Cpu>(params, workers_));
  }

  // `x` takes on `update`, if there is one.
  void norm(float* x, float* update, const float* weight, int heads, int width, float* out) {
    const auto rows = [=](float* data) { return Rows{data, int64_t{heads} * width, width}; };
    const RowsShape shape{DType::kFloat32, p_.tokens, heads, width};
    call(AddRmsNormParams{shape, rows(x), rows(update), weight, p_.eps, out, update ? x : nullptr});
  }

  // A layer with no router has the temporal branch alone.
  void route(const DecodeLayer& layer) {
    if (layer.router_weight) {
      return call(RouteParams{p_.tokens, p_.width, 2, x_, layer.router_weight, layer.router_bias, router_logits_});
    }
    for (int64_t i = 0; scratch_ && i < 2 * p_.tokens; ++i) router_logits_[i] = i % 2 ? -INFINITY : 0;
  }

  // Stores K and V of one cache's tokens, which start at `first`, and puts their attention in the place of their Q.
  void attend(const DecodeCache& cache, const DecodeKeys& keys, int64_t first) {
    const int64_t tokens = cache.layout.total_queries, dim = p_.head_dim;
    const auto own = [&](float* all, int64_t width) { return all ? all + first * width : nullptr; };
    const auto narrowed = [&](float* all, int64_t heads) {
      float* data = own(all, heads * dim);
      if (scratch_ && cache.dtype == DType::kBFloat16) narrow_in_place(data, tokens * heads * dim);
      return Rows{data, heads * dim, dim};
    };
    const auto rows = [](const Heads& x) { return Rows{x.data, x.row_stride, x.head_stride}; };
    const Rows cos{own(p_.cos, dim), dim, 0}, sin{own(p_.sin, dim), dim, 0};
    const RowsShape shape{cache.dtype, tokens, p_.heads, p_.head_dim};
    call(RotateParams{shape, tokens, DType::kFloat32, narrowed(q_, p_.heads), cos, sin, rotated_, p_.kv_heads,
                      narrowed(k_, p_.kv_heads), narrowed(v_, p_.kv_heads), rows(keys.k), rows(keys.v), cache.slots,
                      keys.k.rows});

    float* out = own(q_, p_.heads * dim);
    const DualAttentionInputs in{cache.layout,
                                 {cache.dtype, p_.heads, p_.kv_heads, p_.head_dim, p_.scale},
                                 {rotated_, tokens, p_.heads * dim, dim},
                                 keys.k,
                                 keys.v,
                                 keys.key_k,
                                 keys.key_v,
                                 {own(router_logits_, 2), DType::kFloat32, 2, 1}};
    call(DualAttentionParams{in, out, nullptr, nullptr});
    if (scratch_ && cache.dtype == DType::kBFloat16) widen_in_place(out, tokens * p_.heads * dim);
  }

  static void narrow_in_place(float* data, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      cpu::BFloat16 half;
      cpu::narrow(data[i], half);
      std::memcpy(reinterpret_cast<char*>(data) + i * sizeof half, &half, sizeof half);
    }
  }

  static void widen_in_place(float* data, int64_t count) {
    while (count--) {
      cpu::BFloat16 half;
      std::memcpy(&half, reinterpret_cast<char*>(data) + count * sizeof half, sizeof half);
      data[count] = cpu::widen(half);
    }
  }

  const DecodeStepParams& p_;
  Workspace workspace_;
  int32_t workers_;
  float* x_ = workspace_.take(p_.tokens, p_.width);
  float* q_ = workspace_.take(p_.tokens, p_.heads, p_.head_dim);
  float* rotated_ = workspace_.take(p_.tokens, p_.heads, p_.head_dim);
  float* k_ = workspace_.take(p_.tokens, p_.kv_heads, p_.head_dim);
  float* v_ = workspace_.take(p_.tokens, p_.kv_heads, p_.head_dim);
  float* router_logits_ = workspace_.take(p_.tokens, 2);
  float* inner_ = workspace_.take(p_.tokens, p_.layers[0].up.outputs);
  float* scratch_ = workspace_.take(0);  // All the rest.
  size_t scratch_bytes_ = 0;
};

}  // namespace

// All layers have one shape.
template <>
size_t workspace_bytes<Cpu, DecodeStepParams>(const DecodeStepParams& p, int32_t workers) {
  Step step(p, nullptr, workers);
  step.add_layer(0);
  return step.bytes();
}

template <>
void run<Cpu, DecodeStepParams>(const DecodeStepParams& p, const Launch& launch) {
  Step step(p, launch.workspace, launch.workers);
  for (size_t index = 0; index < p.layers.size(); ++index) step.add_layer(index);
}

}  // namespace divid
