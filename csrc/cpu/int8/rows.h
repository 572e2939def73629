// The int8 product of the LLM, whose tokens lie in rows. A block's 64 outputs lie across the lanes and each token is
// broadcast, so one token wastes no lane, and a token gets the same arithmetic among any number of others.
#pragma once

#include "cpu/int8/linear.h"

namespace divid::cpu::DIVID_ISA {

constexpr int kBlockQuads = kLinearDepth / 4;
constexpr int kBlockVectors = kLinearDepth / kLanes;

// Quantised tokens: for each block of features, every token's unsigned quads, and every token's scale.
struct Tokens {
  float *quads, *scales;
  int64_t count;

  Tokens(int64_t count, int width, Workspace& workspace)
      : quads(workspace.take(linear_blocks(width), count, kBlockQuads)),
        scales(workspace.take(linear_blocks(width), count)),
        count(count) {}

  Tokens from(int block, int64_t token) const {
    Tokens rest = *this;
    rest.quads += (block * count + token) * kBlockQuads;
    rest.scales += block * count + token;
    return rest;
  }
};

// A block that is at most half full turns into two equal halves, so one of them is read, and counts twice.
constexpr int depth_to_read(int features) { return features <= kLinearDepth / 2 ? kLinearDepth / 2 : kLinearDepth; }

// The Hadamard transform across the lanes.
template <int kSpan = 1, int... kLane>
DIVID_INLINE Vec lane_butterflies(Vec x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kSpan < kLanes) {
    const Vec signs{(kLane & kSpan ? -1.0f : 1.0f)...};
    x = lane_butterflies<2 * kSpan>(shuffle<(kLane ^ kSpan)...>(x, x) + x * signs, lanes);
  }
  return x;
}

// Turns up to a block of one token's features as `mix` turns the weights, and quantises them.
DIVID_INLINE void quantize_features(const float* x, int features, const Tokens& target) {
  static constexpr Signs kSigns;
  float padded[kLinearDepth];
  if (features < kLinearDepth) {
    std::fill(std::copy_n(x, features, padded), padded + kLinearDepth, 0);
    x = padded;
  }
  Vec values[kBlockVectors];
  DIVID_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) {
    const Vec flipped = load(x + i * kLanes) * load(kSigns.of + i * kLanes);
    values[i] = lane_butterflies(flipped, std::make_integer_sequence<int, kLanes>{});
  }
  butterflies<kBlockVectors, 1>(values);

  Vec size = splat(kLeastSize);
  DIVID_UNROLL
  for (const Vec& value : values) size = larger_size(size, abs(value));
  size = max_lanes(size);
  *target.scales = size[0] / 127 * (kLinearDepth / depth_to_read(features));
  const Vec inverse = splat(127 / size[0]);
  uint32_t rounded[kLinearDepth];
  DIVID_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) {
    const Vec sum = values[i] * inverse + (kIntegerRounder + kZeroPoint);
    std::memcpy(rounded + i * kLanes, &sum, sizeof sum);
  }
  auto* bytes = reinterpret_cast<uint8_t*>(target.quads);
  for (int i = 0; i < kLinearDepth; ++i) bytes[i] = rounded[i] ^ kUnsignedShift;
}

// Fetches the next block of weights, evenly over the time that this one takes. With few tokens memory bounds the
// product, and each of a tile's loads has its own fetch. With many, each tile starts with its share.
template <bool kStreaming>
struct WeightsAhead {
  uintptr_t address;
  int bytes;  // For each load, or for each tile.

  DIVID_INLINE void each_tile() {
    if constexpr (!kStreaming) {
      for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(reinterpret_cast<void*>(address + byte), 0, 2);
      address += bytes;
    }
  }

  DIVID_INLINE void each_load() {
    if constexpr (kStreaming) __builtin_prefetch(reinterpret_cast<void*>(address += bytes), 0, 2);
  }
};

constexpr int kTileColumns = kTileVectors * kLanes;

// out [kTokens, kTileColumns] += the first kTokens of `tokens` times one block's columns from `column`.
template <int kTokens, class Ahead>
DIVID_INLINE void multiply_tokens_tile(const Tokens& tokens, Blocks weights, int depth, int column, Panel out,
                                       Ahead& ahead) {
  ahead.each_tile();
  Ints sums[kTokens][kTileVectors];
  DIVID_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const Ints whole = Ints(load(weights.sums() + column + v * kLanes));
    const Ints offset = (depth < kLinearDepth ? whole >> 1 : whole) * (kUnsignedShift - kZeroPoint);
    DIVID_UNROLL
    for (int t = 0; t < kTokens; ++t) sums[t][v] = offset;
  }
  const float *left = tokens.quads, *right = weights.quads(0) + column;
  const float* const stop = left + depth / 4;
  do {
    Bits s[kTileVectors][2];
    DIVID_UNROLL
    for (int v = 0; v < 2 * kTileVectors; ++v) {
      ahead.each_load();
      s[v / 2][v % 2] = Bits(load(right + v % 2 * kColumns + v / 2 * kLanes));
    }
    DIVID_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Bits u[2] = {broadcast(left + t * kBlockQuads), broadcast(left + t * kBlockQuads + 1)};
      DIVID_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[t][v] = dot(sums[t][v], u, s[v]);
    }
    left += 2, right += 2 * kColumns;
  } while (left < stop);

  DIVID_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Vec token_scale = splat(tokens.scales[t]);
    DIVID_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      float* target = out[t] + column + v * kLanes;
      const Vec term = __builtin_convertvector(sums[t][v], Vec) * load(weights.scales() + column + v * kLanes);
      store(target, load(target) + term * token_scale);
    }
  }
}

// Whole tiles, and then one lower tile for the tokens that are left.
template <int kTokens = kTileRows, class Ahead>
__attribute__((noinline)) void multiply_tokens(Tokens tokens, int count, Blocks weights, int depth, Panel out,
                                               Ahead ahead) {
  for (; count >= kTokens; count -= kTokens, tokens = tokens.from(0, kTokens), out = out.from(kTokens)) {
    for (int column = 0; column < kColumns; column += kTileColumns) {
      multiply_tokens_tile<kTokens>(tokens, weights, depth, column, out, ahead);
    }
  }
  if constexpr (kTokens > 1) {
    if (count) multiply_tokens<kTokens - 1>(tokens, count, weights, depth, out, ahead);
  }
}

// out [count, kColumns] = the layer's outputs from `strip * kColumns`, for the first `count` of `tokens`.
inline void project_tokens(const Int8Layer& layer, int strip, const Tokens& tokens, int count, Panel out) {
  constexpr int kMostStreamingTokens = 16;
  const int blocks = linear_blocks(layer.inputs), first = strip * kColumns, passes = ceil_div(count, kTileRows);
  float bias[kColumns] = {};
  if (layer.bias) std::copy_n(layer.bias + first, std::min(kColumns, layer.outputs - first), bias);
  for (int token = 0; token < count; ++token) std::copy_n(bias, kColumns, out[token]);

  const auto depth_of = [&](int block) { return depth_to_read(layer.inputs - block % blocks * kLinearDepth); };
  for (int block = 0; block < blocks; ++block) {
    const Blocks weights = Blocks{layer.blocks, kLinearDepth}[int64_t{strip} * blocks + block];
    const auto next = reinterpret_cast<uintptr_t>(weights[1].data);
    const int depth = depth_of(block), bytes = Blocks::floats(depth_of(block + 1)) * sizeof(float);
    if (count <= kMostStreamingTokens) {
      const int loads = passes * depth / 4 * kColumns / kLanes;
      const WeightsAhead<true> ahead{next, int(ceil_div(bytes, loads))};
      multiply_tokens(tokens.from(block, 0), count, weights, depth, out, ahead);
    } else {
      const WeightsAhead<false> ahead{next, int(round_up(bytes / (passes * kColumns / kTileColumns), 64))};
      multiply_tokens(tokens.from(block, 0), count, weights, depth, out, ahead);
    }
  }
}

}  // namespace divid::cpu::DIVID_ISA
