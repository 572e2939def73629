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

// The left operand of a product, in registers.
template <class T, int kColumns>
struct Operand {
  Fragment squares[kColumns / 16];

  DIVID_DEVICE explicit Operand(const Tile<T, kTileRows, kColumns>& tile) {
#pragma unroll
    for (int j = 0; j < kColumns / 16; ++j) squares[j] = tile.left_operand(warp_index(), j);
  }

  // A product's layout is already that of an operand, so no value leaves its lane.
  DIVID_DEVICE explicit Operand(const Accumulator<kColumns>& values) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      squares[n / 2].at[n % 2 * 2] = pack<T>(values.at[n][0], values.at[n][1]);
      squares[n / 2].at[n % 2 * 2 + 1] = pack<T>(values.at[n][2], values.at[n][3]);
    }
  }

  DIVID_DEVICE Fragment square(int j) const { return squares[j]; }
};

// The left operand of a product, read from shared memory at each use, for a kernel that is short of registers.
template <class T, int kColumns>
struct SharedOperand {
  const Tile<T, kTileRows, kColumns>& tile;

  DIVID_DEVICE Fragment square(int j) const { return tile.left_operand(warp_index(), j); }
};

// left rightᵀ
template <class Left, class T, int kRows, int kDim>
DIVID_DEVICE Accumulator<kRows> multiply_transposed(const Left& left, const Tile<T, kRows, kDim>& right) {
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
  const Operand<T, kRows> rounded(left);
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i) {
#pragma unroll
    for (int j = 0; j < kDim / 16; ++j) {
      const Fragment b = right.right_operand(i, j);
      mma<T>(sum.at[2 * j], rounded.square(i), b.at[0], b.at[1]);
      mma<T>(sum.at[2 * j + 1], rounded.square(i), b.at[2], b.at[3]);
    }
  }
}

}  // namespace divid::gpu
