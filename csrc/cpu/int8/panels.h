// The int8 kernels keep 64 tokens side by side, in panels [features, 64]. Each lane is one token, so norms, rotations
// and softmaxes never cross lanes, and a token's result cannot depend on its neighbours.
#pragma once

#include <algorithm>

#include "cpu/simd/multiply.h"
#include "params.h"

namespace divid::cpu::DIVID_ISA {

constexpr int kColumns = 64;

// Rows of kColumns floats.
struct Panel {
  float* data;

  float* operator[](int64_t row) const { return data + row * kColumns; }
  Panel from(int64_t row) const { return {(*this)[row]}; }
};

// panel [width, kColumns] = the transpose of `source` [rows, width]. Spare columns get zero.
inline void load_panel(Matrix<const float> source, int rows, int width, Panel panel) {
  const int whole = width / kLanes * kLanes;
  for (int row = 0; row < kColumns; row += kLanes) {
    for (int feature = 0; feature < whole; feature += kLanes) {
      Vec block[kLanes];
      DIVID_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = row + i < rows ? load(source[row + i] + feature) : Vec{};
      transpose(block);
      DIVID_UNROLL
      for (int i = 0; i < kLanes; ++i) store(panel[feature + i] + row, block[i]);
    }
  }
  for (int feature = whole; feature < width; ++feature) {
    for (int row = 0; row < kColumns; ++row) panel[feature][row] = row < rows ? source[row][feature] : 0;
  }
}

// Starts to fetch rows that are about to be written. They lie far apart, so the processor would not foresee it.
inline void fetch_for_writing(Matrix<float> target, int rows, int width) {
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < width; at += 16) __builtin_prefetch(target[row] + at, 1, 2);
  }
}

// The reverse of `load_panel`.
inline void store_panel(Panel panel, int rows, int width, Matrix<float> target) {
  const int whole = width / kLanes * kLanes;
  for (int row = 0; row < rows; row += kLanes) {
    for (int feature = 0; feature < whole; feature += kLanes) {
      Vec block[kLanes];
      DIVID_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(panel[feature + i] + row);
      transpose(block);
      DIVID_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (row + i < rows) store(target[row + i] + feature, block[i]);
      }
    }
  }
  for (int feature = whole; feature < width; ++feature) {
    for (int row = 0; row < rows; ++row) target[row][feature] = panel[feature][row];
  }
}

// Sets every element of row i to `values[i]`, or adds that.
inline void spread(const float* values, int rows, Panel panel, Write write) {
  for (int row = 0; row < rows; ++row) {
    const Vec value = splat(values[row]);
    for (int column = 0; column < kColumns; column += kLanes) {
      store(panel[row] + column, write == Write::kAdd ? load(panel[row] + column) + value : value);
    }
  }
}

// What a layer norm needs to know of each column.
struct Moments {
  alignas(64) float mean[kColumns] = {}, inverse_deviation[kColumns] = {};

  Moments(Panel panel, int rows, float eps) {
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < kColumns; at += kLanes) store(mean + at, load(mean + at) + load(panel[row] + at));
    }
    for (float& sum : mean) sum /= rows;
    float* squares = inverse_deviation;
    for (int row = 0; row < rows; ++row) {
      for (int at = 0; at < kColumns; at += kLanes) {
        const Vec centred = load(panel[row] + at) - load(mean + at);
        store(squares + at, load(squares + at) + centred * centred);
      }
    }
    for (float& sum : inverse_deviation) sum = 1 / std::sqrt(sum / rows + eps);
  }
};

}  // namespace divid::cpu::DIVID_ISA
