// The instructions that a warp executes as one.
#include <cstring>

#include "formats.h"
#include "layouts.h"
#include "parts.h"

namespace divid::emulator {
namespace {

std::vector<float> decode_all(Format format) {
  std::vector<float> values(1 << 16);
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = decode(bits, format);
  return values;
}

const std::vector<float> kBFloat16Values = decode_all(kBFloat16), kFloat16Values = decode_all(kFloat16);

uint32_t element(const uint32_t* pairs, int i) { return pairs[i / 2] >> 16 * (i % 2) & 0xffff; }

void shuffle(Registers* lanes, int mask) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < (lane ^ mask)) std::swap(lanes[lane].value, lanes[(lane ^ mask) % kLanes].value);
  }
}

void ballot(Registers* lanes) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane].value << lane;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane].value = votes;
}

template <bool kTransposed>
void load_matrices(Registers* lanes) {
  uint16_t rows[kLanes][8];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(rows[lane], lanes[lane].row, sizeof(rows[lane]));
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    for (int r = 0; r < 4; ++r) {
      const Place low = place_in_matrices(lane, 2 * r, kTransposed);
      const Place high = place_in_matrices(lane, 2 * r + 1, kTransposed);
      lanes[lane].a[r] = rows[low.row][low.column] | uint32_t{rows[high.row][high.column]} << 16;
    }
  }
}

const char* mma(Registers* lanes, const float* value_of) {
  float a[16][16], b[16][8], c[16][8];
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      a[place_in_a(lane, i).row][place_in_a(lane, i).column] = value_of[element(lanes[lane].a, i)];
    for (int i = 0; i < 4; ++i)
      b[place_in_b(lane, i).row][place_in_b(lane, i).column] = value_of[element(lanes[lane].b, i)];
  }
  int nans = 0;
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 8; ++n) {
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[m][k] * b[k][n];
      c[m][n] = sum;
      nans += sum != sum;
    }
  }
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane].c[i] += c[place_in_c(lane, i).row][place_in_c(lane, i).column];
  }
  return nans == 0 || options.allow_nan ? nullptr : "NaN reaches an mma";
}

}  // namespace

const char* execute_for_warp(Instruction instruction, int detail, Registers* lanes) {
  if (instruction == Instruction::kMmaBFloat16) return mma(lanes, kBFloat16Values.data());
  if (instruction == Instruction::kMmaFloat16) return mma(lanes, kFloat16Values.data());
  if (instruction == Instruction::kLoadMatrices) load_matrices<false>(lanes);
  if (instruction == Instruction::kLoadMatricesTransposed) load_matrices<true>(lanes);
  if (instruction == Instruction::kShuffle) shuffle(lanes, detail);
  if (instruction == Instruction::kBallot) ballot(lanes);
  return nullptr;
}

}  // namespace divid::emulator
