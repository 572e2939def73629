#include "cpu/simd/multiply.h"

namespace divid::cpu::DIVID_ISA {

void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write,
              RowsAhead& ahead) {
  multiply<float, RowsAhead>(a, b, c, rows, columns, depth, write, ahead);
}

}  // namespace divid::cpu::DIVID_ISA
