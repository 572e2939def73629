// A warp's 16 rows of a matrix in registers, and their products with tiles.
#pragma once

#include "tile.cuh"

namespace divid::gpu {

// A lane holds parts of two rows, its upper (0) and its lower (1). This is their index in the block's tile.
DIVID_DEVICE int own_row(int half) { return 16 * warp_index() + lane_index() / 4 + 8 * half; }

// Of every 8 columns a lane holds this one and the next. So four adjacent lanes, a quad, hold a row.
DIVID_DEVICE int own_column() { return 2 * (lane_index() % 4); }
constexpr int kQuad = 4;

template <int kColumns>
struct Accumulator {
  float at[kColumns / 8][4] = {};

  // The lane's element in row `half` and column `own_column() + offset`.
  DIVID_DEVICE float& operator()(int half, int offset) { return at[offset / 8][2 * half + offset % 2]; }

  // Calls `visit(element, half, offset)`.
  template <class Visit>
  DIVID_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
#pragma unroll
      for (int e = 0; e < 4; ++e) visit(at[n][e], e / 2, 8 * n + e % 2);
    }
  }

  DIVID_DEVICE void store_row(int half, float* row, float factor) {
#pragma unroll
    for (int offset = 0; offset < kColumns; offset += 8) {
      store_rounded(row + own_column() + offset, {factor * (*this)(half, offset), factor * (*this)(half, offset + 1)});
    }
  }

  // Needs the whole warp: neighbours swap pairs of 16-bit numbers, so that a quad writes whole 32-byte sectors.
  template <class T>
  DIVID_DEVICE void store_row_if(bool wanted, int half, T* row, float factor) {
    const bool odd = lane_index() % 2;
    const auto pair_at = [&](int offset) {
      return pack<T>(factor * (*this)(half, offset), factor * (*this)(half, offset + 1));
    };
#pragma unroll
    for (int offset = 0; offset < kColumns; offset += 16) {
      const uint32_t left = pair_at(offset), right = pair_at(offset + 8);
      const uint32_t other = shuffle_xor(odd ? left : right, 1);
      auto* target = reinterpret_cast<Vector<uint32_t, 2>*>(row + own_column() + (odd ? 6 : 0) + offset);
      if (wanted) store_global(target, {{odd ? other : left, odd ? right : other}});
    }
  }
};

// The warp's rows of a tile as the left operand of products. The first kHeld columns stay in registers. A kernel that
// is short of those reads the others from the tile at each use.
template <class T, int kDim, int kHeld = kDim>
class Operand {
 public:
  DIVID_DEVICE explicit Operand(const Tile<T, kTileRows, kDim>& tile) : tile_(tile) {
#pragma unroll
    for (int j = 0; j < kHeld / 16; ++j) held_[j] = tile.left_operand(warp_index(), j);
  }

  DIVID_DEVICE Fragment square(int j) const { return j < kHeld / 16 ? held_[j] : tile_.left_operand(warp_index(), j); }

 private:
  const Tile<T, kTileRows, kDim>& tile_;
  Fragment held_[kDim / 16];
};

// left rightᵀ
template <class T, int kRows, int kDim, int kHeld>
DIVID_DEVICE Accumulator<kRows> multiply_transposed(const Operand<T, kDim, kHeld>& left,
                                                    const Tile<T, kRows, kDim>& right) {
  Accumulator<kRows> product;
#pragma unroll
  for (int j = 0; j < kDim / 16; ++j) {
    const Fragment a = left.square(j);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const Fragment b = right.right_operand_transposed(i, j);
      mma<T>(product.at[2 * i], a, b.at[0], b.at[1]);
      mma<T>(product.at[2 * i + 1], a, b.at[2], b.at[3]);
    }
  }
  return product;
}

// sum += left right, with `left` rounded to T
template <class T, int kRows, int kDim>
DIVID_DEVICE void add_product(Accumulator<kDim>& sum, const Accumulator<kRows>& left,
                              const Tile<T, kRows, kDim>& right) {
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i) {
    // Two 16 x 8 products side by side already have the layout of a left operand, so no value leaves its lane.
    const float *low = left.at[2 * i], *high = left.at[2 * i + 1];
    const Fragment a{
        {pack<T>(low[0], low[1]), pack<T>(low[2], low[3]), pack<T>(high[0], high[1]), pack<T>(high[2], high[3])}};
#pragma unroll
    for (int j = 0; j < kDim / 16; ++j) {
      const Fragment b = right.right_operand(i, j);
      mma<T>(sum.at[2 * j], a, b.at[0], b.at[1]);
      mma<T>(sum.at[2 * j + 1], a, b.at[2], b.at[3]);
    }
  }
}

}  // namespace divid::gpu
