// Conversion between float and the two 16-bit formats.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace divid::emulator {

struct Format {
  int fraction_bits, bias;

  constexpr uint32_t infinity() const { return (2 * bias + 1) << fraction_bits; }
};

constexpr Format kBFloat16{7, 127}, kFloat16{10, 15};

// To the nearest, ties to even, as cvt.rn does.
inline uint32_t encode(float x, Format format) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t sign = std::signbit(x) ? 0x8000 : 0;
  if (x == 0 || std::isinf(x)) return sign | (x == 0 ? 0 : format.infinity());
  const int exponent = std::max(std::ilogb(x), 1 - format.bias);
  const uint32_t significand = std::lrint(std::ldexp(std::fabs(x), format.fraction_bits - exponent));
  // The significand's leading one carries into the exponent's field.
  return sign | std::min(significand + ((exponent + format.bias - 1) << format.fraction_bits), format.infinity());
}

inline float decode(uint32_t bits, Format format) {
  const uint32_t magnitude = bits & 0x7fff;
  if (magnitude > format.infinity()) return NAN;
  const int field = std::max<int>(magnitude >> format.fraction_bits, 1);
  const float significand = magnitude - ((field - 1) << format.fraction_bits);
  const float value =
      magnitude == format.infinity() ? INFINITY : std::ldexp(significand, field - format.bias - format.fraction_bits);
  return bits & 0x8000 ? -value : value;
}

}  // namespace divid::emulator
