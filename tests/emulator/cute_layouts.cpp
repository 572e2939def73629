// Compares layouts.h with the layouts that CUTLASS uses on real hardware, and prints how many elements agree.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "layouts.h"

using namespace divid::emulator;

// `index(lane, i)` is what CuTe's layout should give for a lane's element i, which is `bits` wide in its terms.
template <class Layout, class Index>
void compare(const char* name, int elements, int bits, Index index) {
  int equal = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < elements; ++i) equal += Layout{}(lane, i * bits) == index(lane, i);
  }
  std::printf("%s %d %d\n", name, equal, 32 * elements);
}

// CuTe counts down columns: of (M, K) for A, of (N, K) for B and of (M, N) for C.
template <class Instruction>
void compare_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  const auto down_columns = [](Place place) { return place.row + 16 * place.column; };
  compare<typename Traits::ALayout>("A", 8, 1, [&](int lane, int i) { return down_columns(place_in_a(lane, i)); });
  compare<typename Traits::CLayout>("C", 4, 1, [&](int lane, int i) { return down_columns(place_in_c(lane, i)); });
  compare<typename Traits::BLayout>(
      "B", 4, 1, [](int lane, int i) { return place_in_b(lane, i).column + 8 * place_in_b(lane, i).row; });
}

// An element's first bit has the same number at its source and at its destination.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare<typename Traits::DstLayout>(transposed ? "ldmatrix.trans" : "ldmatrix", 8, 16, [&](int lane, int i) {
    const Place place = place_in_matrices(lane, i, transposed);
    return typename Traits::SrcLayout{}(place.row, 16 * place.column);
  });
}

int main() {
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
}
