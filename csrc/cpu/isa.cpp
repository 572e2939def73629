// Chooses an instruction set, once, and sends the SIMD kernels to it.
#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "backend.h"

#if defined(__x86_64__) && !defined(DIVID_BASELINE_ONLY)
#define DIVID_HAS_AVX 1
#endif

namespace divid {
namespace {

enum Isa { kBaseline, kAvx2, kAvx512 };
constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

Isa widest() {
#ifdef DIVID_HAS_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? kAvx512 : kAvx2;
  }
#endif
  return kBaseline;
}

Isa choose() {
  const char* wanted = std::getenv("DIVID_CPU_ISA");
  if (!wanted || !*wanted) return widest();
  std::string choices;
  for (int isa = kBaseline; isa <= widest(); ++isa) {
    if (std::string(wanted) == kNames[isa]) return Isa(isa);
    choices += std::string(isa ? ", " : "") + kNames[isa];
  }
  throw std::invalid_argument(std::string("DIVID_CPU_ISA is '") + wanted + "'; this processor has " + choices);
}

Isa chosen() {
  static const Isa isa = choose();
  return isa;
}

}  // namespace

const char* cpu::isa_name() { return kNames[chosen()]; }

#ifdef DIVID_HAS_AVX
#define DIVID_DISPATCH(call) \
  (chosen() == kAvx512 ? cpu::avx512::call : chosen() == kAvx2 ? cpu::avx2::call : cpu::baseline::call)
#else
#define DIVID_DISPATCH(call) (chosen(), cpu::baseline::call)
#endif

#define DIVID_DEFINE_KERNEL(Params)                                            \
  template <>                                                                  \
  size_t workspace_bytes<Cpu, Params>(const Params& params, int32_t workers) { \
    return DIVID_DISPATCH(workspace_bytes(params, workers));                   \
  }                                                                            \
  template <>                                                                  \
  void run<Cpu, Params>(const Params& params, const Launch& launch) {          \
    DIVID_DISPATCH(run(params, launch));                                       \
  }

DIVID_DEFINE_KERNEL(FrameScoresParams)
DIVID_DEFINE_KERNEL(DualAttentionParams)
DIVID_DEFINE_KERNEL(DualAttentionBackwardParams)

}  // namespace divid
