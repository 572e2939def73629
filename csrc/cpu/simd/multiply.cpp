#include "cpu/simd/multiply.h"

namespace divid::cpu::DIVID_ISA {

void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write) {
  struct {
    void operator()() const {}
  } nothing;
  multiply(a, b, c, rows, columns, depth, write, nothing);
}

}  // namespace divid::cpu::DIVID_ISA
