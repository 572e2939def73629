// Rows of one head in shared memory.
#pragma once

#include "warp.cuh"

namespace divid::gpu {

// A block takes this many rows at a time: 16 a warp, the height of one mma.
constexpr int kTileRows = 16 * kWarps;

// Where a row of a tile comes from. A row that is not present becomes zeros, for its memory may hold NaN.
template <class T>
struct RowSource {
  const T* data;
  bool present;
};

// Stored as panels of 64 columns, so that a panel's row is 8 chunks and covers all 32 banks. Chunk c of row r lies at
// c ^ (r % 8). Then neither a row (cp.async) nor a column of 8 chunks (ldmatrix) meets a bank twice.
template <class T, int kRows, int kDim>
struct alignas(128) Tile {
  Chunk chunks[kDim / 64][kRows][8];

  // The whole block calls this. `source_of(row)` gives a RowSource.
  template <class Source>
  DIVID_DEVICE void start_copy(Source source_of) {
    const unsigned row = thread_index() / 8, chunk = thread_index() % 8;
    Chunk* target = &chunks[0][row][chunk ^ row % 8];
#pragma unroll
    for (int step = 0; step < kRows; step += kThreads / 8) {
      const RowSource<T> source = source_of(row + step);
#pragma unroll
      for (int panel = 0; panel < kDim / 64; ++panel) {
        copy_async(target + (panel * kRows + step) * 8, source.data + 8 * chunk + 64 * panel, source.present);
      }
    }
  }

  // Each of these loads the 16 x 16 square at (16 i, 16 j).

  DIVID_DEVICE Fragment left_operand(int i, int j) const {
    return load_matrices(chunk_in_square(i, j, lane_index() % 16, lane_index() / 16));
  }

  // Registers 0 and 1 hold the square's first 8 columns, 2 and 3 the others.
  DIVID_DEVICE Fragment right_operand(int i, int j) const {
    return load_matrices_transposed(chunk_in_square(i, j, lane_index() % 16, lane_index() / 16));
  }

  // The same of the square's transpose.
  DIVID_DEVICE Fragment right_operand_transposed(int i, int j) const {
    return load_matrices(chunk_in_square(i, j, lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2));
  }

 private:
  // Grouped so that a lane needs four addresses for the whole tile, and the rest are constant offsets.
  DIVID_DEVICE const Chunk* chunk_in_square(int i, int j, unsigned row, unsigned half) const {
    const Chunk* first = &chunks[0][0][0];
    return first + ((8 * row + (half ^ row % 8)) ^ 2 * (j % 4)) + (j / 4 * kRows + 16 * i) * 8;
  }
};

}  // namespace divid::gpu
