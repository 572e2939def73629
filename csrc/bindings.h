// Binds the entry points of one back end. Structs arrive as tuples in the order of their fields, pointers as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <type_traits>

#include "backend.h"

namespace divid {
namespace bindings {

template <class... Fields>
void read_fields(pybind11::handle source, Fields&... fields);

template <class T>
void read(pybind11::handle source, T& value) {
  if constexpr (std::is_pointer_v<T>) {
    value = reinterpret_cast<T>(source.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(source.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    value = source.cast<T>();
  } else if constexpr (std::is_same_v<T, Layout>) {
    read_fields(source, value.table, value.segments, value.total_queries, value.max_queries, value.max_voters,
                value.max_lead, value.max_video, value.max_text, value.max_keys, value.max_frames);
  } else if constexpr (std::is_same_v<T, Heads>) {
    read_fields(source, value.data, value.rows, value.row_stride, value.head_stride);
  } else if constexpr (std::is_same_v<T, Launch>) {
    read_fields(source, value.workspace, value.stream, value.workers);
  } else if constexpr (std::is_same_v<T, AttentionShape>) {
    read_fields(source, value.dtype, value.heads, value.kv_heads, value.head_dim, value.scale);
  } else if constexpr (std::is_same_v<T, FrameScoresParams>) {
    read_fields(source, value.layout, value.shape, value.q, value.k, value.frame_of_row, value.scores);
  } else if constexpr (std::is_same_v<T, SelectKeyframesParams>) {
    read_fields(source, value.layout, value.top_k, value.scores, value.features, value.frame_bytes,
                value.frame_stride_bytes, value.selected, value.indices, value.keyframes);
  } else if constexpr (std::is_same_v<T, SelectKeyframesBackwardParams>) {
    read_fields(source, value.dtype, value.frames, value.frame_elements, value.selected, value.indices,
                value.keyframes_grad, value.features_grad);
  } else if constexpr (std::is_same_v<T, DualAttentionInputs>) {
    read_fields(source, value.layout, value.shape, value.q, value.k, value.v, value.key_k, value.key_v,
                value.router_logits);
  } else if constexpr (std::is_same_v<T, DualAttentionParams>) {
    read_fields(source, value.in, value.out, value.branch_out, value.branch_lse);
  } else {
    static_assert(std::is_same_v<T, DualAttentionBackwardParams>);
    read_fields(source, value.in, value.out_grad, value.branch_out, value.branch_lse, value.q_grad, value.k_grad,
                value.v_grad, value.key_k_grad, value.key_v_grad, value.router_grad);
  }
}

template <class... Fields>
void read_fields(pybind11::handle source, Fields&... fields) {
  const auto tuple = source.cast<pybind11::tuple>();
  if (tuple.size() != sizeof...(fields)) throw std::runtime_error("the extension is out of date; install Divid again");
  size_t next = 0;
  (read(tuple[next++], fields), ...);
}

template <class T>
T unpack(pybind11::handle source) {
  T value;
  read(source, value);
  return value;
}

template <class Backend, class Params>
void bind_kernel(pybind11::module_& backend, const char* name) {
  auto kernel = backend.def_submodule(name);
  kernel.def("workspace_bytes", [](pybind11::tuple params, int32_t workers) {
    return workspace_bytes<Backend>(unpack<Params>(params), workers);
  });
  kernel.def("run", [](pybind11::tuple params_fields, pybind11::tuple launch_fields) {
    const auto params = unpack<Params>(params_fields);
    const auto launch = unpack<Launch>(launch_fields);
    pybind11::gil_scoped_release released;
    run<Backend>(params, launch);
  });
}

}  // namespace bindings

// Adds the submodule `name`, with one submodule a kernel.
template <class Backend>
pybind11::module_ bind_backend(pybind11::module_& extension, const char* name) {
  auto backend = extension.def_submodule(name);
  bindings::bind_kernel<Backend, FrameScoresParams>(backend, "frame_scores");
  bindings::bind_kernel<Backend, SelectKeyframesParams>(backend, "select_keyframes");
  bindings::bind_kernel<Backend, SelectKeyframesBackwardParams>(backend, "select_keyframes_backward");
  bindings::bind_kernel<Backend, DualAttentionParams>(backend, "dual_attention");
  bindings::bind_kernel<Backend, DualAttentionBackwardParams>(backend, "dual_attention_backward");
  return backend;
}

}  // namespace divid
