// The steps between a decoder layer's products, each in one pass over its rows.
#include <stdexcept>
#include <string>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/tiles.h"
#include "cpu/threads.h"

namespace divid::cpu::DIVID_ISA {
namespace {

// kLanes elements of a row, or the fewer that are left at its end.
struct Word {
  int at, count;

  template <class T>
  DIVID_INLINE Vec read(const T* row) const {
    if (count == kLanes) return load(row + at);
    T padded[kLanes] = {};
    std::copy_n(row + at, count, padded);
    return load(padded);
  }

  template <class T>
  DIVID_INLINE void write(T* row, Vec value) const {
    if (count == kLanes) return store(row + at, value);
    T padded[kLanes];
    store(padded, value);
    std::copy_n(padded, count, row + at);
  }
};

template <class Body>
DIVID_INLINE void for_each_word(int width, const Body& body) {
  for (int at = 0; at < width; at += kLanes) body(Word{at, std::min(kLanes, width - at)});
}

template <class T>
DIVID_INLINE Vec rounded(Vec x) {
  return std::is_same_v<T, float> ? x : Vec(round_to_bfloat16(Bits(x)) << 16);
}

template <class T>
T* row_of(const Rows& x, int64_t row, int head = 0) {
  return static_cast<T*>(x.data) + row * x.row_stride + head * x.head_stride;
}

Rows output(void* data, const RowsShape& shape) {
  if (data) prefer_huge_pages(data, shape.rows * shape.heads * shape.width * element_bytes(shape.dtype));
  return {data, int64_t{shape.heads} * shape.width, shape.width};
}

// Calls `body(row, head)`. A worker takes adjacent rows.
template <class Body>
void for_each_row(int64_t rows, int heads, int width, int workers, const Body& body) {
  constexpr double kCostOfAnElement = 8;  // In multiply-adds.
  const int shares = workers_for(kCostOfAnElement * rows * heads * width, workers);
  parallel_for(shares, shares, [&](int64_t share, int) {
    for (int64_t row = rows * share / shares; row < rows * (share + 1) / shares; ++row) {
      for (int head = 0; head < heads; ++head) body(row, head);
    }
  });
}

template <class T>
void add_rms_norm(const AddRmsNormParams& p, int workers) {
  const int width = p.shape.width;
  const Rows all_normed = output(p.normed, p.shape), all_sums = output(p.sum, p.shape);
  for_each_row(p.shape.rows, p.shape.heads, width, workers, [&](int64_t row, int head) {
    const T* x = row_of<T>(p.x, row, head);
    if (p.sum) {
      T *residual = row_of<T>(p.residual, row, head), *sum = row_of<T>(all_sums, row, head);
      for_each_word(width, [&](Word word) { word.write(sum, word.read(x) + word.read(residual)); });
      x = sum;
    }
    Vec squares{};
    for_each_word(width, [&](Word word) { squares += word.read(x) * word.read(x); });
    const float scale = 1 / std::sqrt(sum_lanes(squares)[0] / width + p.eps);
    T* normed = row_of<T>(all_normed, row, head);
    const T* weight = static_cast<const T*>(p.weight);
    for_each_word(width, [&](Word word) { word.write(normed, word.read(weight) * rounded<T>(word.read(x) * scale)); });
  });
}

template <class T>
void swiglu(const SwiGluParams& p, int workers) {
  const Rows all_out = output(p.out, p.shape);
  for_each_row(p.shape.rows, p.shape.heads, p.shape.width, workers, [&](int64_t row, int head) {
    T *gate = row_of<T>(p.gate, row, head), *up = row_of<T>(p.up, row, head), *out = row_of<T>(all_out, row, head);
    for_each_word(p.shape.width, [&](Word word) {
      const Vec x = word.read(gate);
      word.write(out, rounded<T>(gated(x, x)) * word.read(up));
    });
  });
}

template <class T, class Angle>
void rotate_head(const T* x, const Angle* cos, const Angle* sin, int half, T* out) {
  for_each_word(half, [&](Word word) {
    const Vec first = word.read(x), second = word.read(x + half);
    word.write(out, rounded<Angle>(first * word.read(cos)) - rounded<Angle>(second * word.read(sin)));
    word.write(out + half,
               rounded<Angle>(second * word.read(cos + half)) + rounded<Angle>(first * word.read(sin + half)));
  });
}

template <class T, class Angle>
void rotate(const RotateParams& p, int workers) {
  const int width = p.shape.width;
  const Rows out = output(p.out, p.shape);
  for_each_row(p.rows, p.kv_heads + p.shape.heads, width, workers, [&](int64_t row, int head) {
    const Angle *cos = row_of<Angle>(p.cos, row), *sin = row_of<Angle>(p.sin, row);
    if (head < p.kv_heads) {
      rotate_head(row_of<T>(p.k, row, head), cos, sin, width / 2, row_of<T>(p.all_k, p.slots[row], head));
      std::copy_n(row_of<T>(p.v, row, head), width, row_of<T>(p.all_v, p.slots[row], head));
    } else if (const int64_t query = row - (p.rows - p.shape.rows); query >= 0) {
      head -= p.kv_heads;
      rotate_head(row_of<T>(p.q, query, head), cos, sin, width / 2, row_of<T>(out, query, head));
    }
  });
}

}  // namespace

template <>
size_t workspace_bytes(const AddRmsNormParams&, int32_t) {
  return 0;
}

template <>
void run(const AddRmsNormParams& p, const Launch& launch) {
  with_element(p.shape.dtype, [&](auto element) { add_rms_norm<decltype(element)>(p, launch.workers); });
}

template <>
size_t workspace_bytes(const SwiGluParams&, int32_t) {
  return 0;
}

template <>
void run(const SwiGluParams& p, const Launch& launch) {
  with_element(p.shape.dtype, [&](auto element) { swiglu<decltype(element)>(p, launch.workers); });
}

template <>
size_t workspace_bytes(const RotateParams&, int32_t) {
  return 0;
}

template <>
void run(const RotateParams& p, const Launch& launch) {
  for (int64_t row = 0; p.kv_heads && row < p.rows; ++row) {
    if (p.slots[row] < 0 || p.slots[row] >= p.capacity) {
      throw std::out_of_range("rotate_and_store: slots has " + std::to_string(p.slots[row]) + ", and the cache has " +
                              std::to_string(p.capacity) + " rows");
    }
  }
  if (p.angle_dtype == DType::kBFloat16) return rotate<BFloat16, BFloat16>(p, launch.workers);
  with_element(p.shape.dtype, [&](auto element) { rotate<decltype(element), float>(p, launch.workers); });
}

template <>
size_t workspace_bytes(const RouteParams&, int32_t) {
  return 0;
}

template <>
void run(const RouteParams& p, const Launch& launch) {
  for_each_row(p.rows, p.outputs, p.inputs, launch.workers, [&](int64_t row, int output) {
    const float *x = p.x + row * p.inputs, *weight = p.weight + int64_t{output} * p.inputs;
    Vec sum{};
    for_each_word(p.inputs, [&](Word word) { sum += word.read(x) * word.read(weight); });
    p.out[row * p.outputs + output] = sum_lanes(sum)[0] + p.bias[output];
  });
}

}  // namespace divid::cpu::DIVID_ISA
