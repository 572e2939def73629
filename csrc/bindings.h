// Binds the entry points of one back end. Structs arrive as tuples in the order of their fields, vectors as lists, and
// pointers as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <type_traits>
#include <utility>

#include "backend.h"

namespace divid {
namespace bindings {

template <class T>
T unpack(pybind11::handle source);

// Becomes whichever type the field that it initialises has.
struct Field {
  pybind11::handle source;

  template <class T>
  operator T() const {
    return unpack<T>(source);
  }
};

// The number of a struct's fields is the most initialisers that it takes.
template <class T, class... Fields>
constexpr size_t count_fields(...) {
  return sizeof...(Fields);
}

template <class T, class... Fields>
constexpr auto count_fields(int) -> decltype(T{Fields{}..., Field{}}, size_t{}) {
  return count_fields<T, Fields..., Field>(0);
}

template <class T, size_t... kIndices>
T unpack_fields(pybind11::handle source, std::index_sequence<kIndices...>) {
  if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(kIndices)) {
    throw std::runtime_error("the extension is out of date; install Divid again");
  }
  return T{Field{PyTuple_GET_ITEM(source.ptr(), kIndices)}...};
}

template <class T>
constexpr bool kIsVector = false;

template <class T>
constexpr bool kIsVector<std::vector<T>> = true;

template <class T>
T unpack(pybind11::handle source) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(source.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(source.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    return source.cast<T>();
  } else if constexpr (kIsVector<T>) {
    T items;
    for (const pybind11::handle item : source.cast<pybind11::list>()) {
      items.push_back(unpack<typename T::value_type>(item));
    }
    return items;
  } else {
    return unpack_fields<T>(source, std::make_index_sequence<count_fields<T>(0)>{});
  }
}

// Adds the function `name(params, stream, workers, allocate)`. If the kernel needs a workspace, `allocate(bytes)` must
// give a tensor.
template <class Backend, class Params>
void bind_kernel(pybind11::module_& backend, const char* name) {
  backend.def(name, [](pybind11::handle fields, uintptr_t stream, int32_t workers, pybind11::handle allocate) {
    const auto params = unpack<Params>(fields);
    const size_t bytes = workspace_bytes<Backend>(params, workers);
    const pybind11::object workspace = bytes ? allocate(bytes) : pybind11::object();
    void* const address = bytes ? unpack<void*>(workspace.attr("data_ptr")()) : nullptr;
    pybind11::gil_scoped_release released;
    run<Backend>(params, {address, reinterpret_cast<void*>(stream), workers});
  });
}

}  // namespace bindings

// Adds the submodule `name`, with the kernels that every back end has.
template <class Backend>
pybind11::module_ bind_backend(pybind11::module_& extension, const char* name) {
  auto backend = extension.def_submodule(name);
  bindings::bind_kernel<Backend, FrameScoresParams>(backend, "frame_scores");
  bindings::bind_kernel<Backend, SelectKeyframesParams>(backend, "select_keyframes");
  bindings::bind_kernel<Backend, SelectKeyframesBackwardParams>(backend, "select_keyframes_backward");
  bindings::bind_kernel<Backend, DualAttentionParams>(backend, "dual_attention");
  bindings::bind_kernel<Backend, DualAttentionBackwardParams>(backend, "dual_attention_backward");
  bindings::bind_kernel<Backend, AddRmsNormParams>(backend, "add_rms_norm");
  bindings::bind_kernel<Backend, SwiGluParams>(backend, "swiglu");
  bindings::bind_kernel<Backend, RotateParams>(backend, "rotate");
  return backend;
}

}  // namespace divid
