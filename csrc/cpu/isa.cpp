// Chooses an instruction set, once, and sends the SIMD kernels to it.
#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "backend.h"

// Each set has a name, the set whose float kernels it uses, and a test of the processor. The best comes last.
#if defined(__x86_64__) && !defined(DIVID_BASELINE_ONLY)
#include <cpuid.h>

static bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
static bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

// Most compilers' __builtin_cpu_supports does not know it.
static bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

#define DIVID_WIDER_ISAS(X)                        \
  X(avx2, avx2, has_avx2())                        \
  X(avx2_vnni, avx2, has_avx2() && has_avx_vnni()) \
  X(avx512, avx512, has_avx512())                  \
  X(avx512_vnni, avx512, has_avx512() && __builtin_cpu_supports("avx512vnni"))
#elif defined(__aarch64__) && defined(__linux__) && !defined(DIVID_BASELINE_ONLY)
#include <sys/auxv.h>

#define DIVID_WIDER_ISAS(X) X(neon_dot, baseline, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#else
#define DIVID_WIDER_ISAS(X)
#endif

#define DIVID_ISAS(X) X(baseline, baseline, true) DIVID_WIDER_ISAS(X)

namespace divid {
namespace {

#define DIVID_NAME(isa, floats, test) #isa,
#define DIVID_TEST(isa, floats, test) test,
#define DIVID_FLOAT_KERNEL(isa, floats, test) {cpu::floats::workspace_bytes<Params>, cpu::floats::run<Params>},
#define DIVID_INT8_KERNEL(isa, floats, test) {cpu::isa::workspace_bytes<Params>, cpu::isa::run<Params>},

constexpr const char* kNames[] = {DIVID_ISAS(DIVID_NAME)};

template <class Params>
struct Kernel {
  size_t (*workspace_bytes)(const Params&, int32_t);
  void (*run)(const Params&, const Launch&);
};

template <class Params>
constexpr Kernel<Params> kFloatKernels[] = {DIVID_ISAS(DIVID_FLOAT_KERNEL)};

template <class Params>
constexpr Kernel<Params> kInt8Kernels[] = {DIVID_ISAS(DIVID_INT8_KERNEL)};

int choose() {
  const bool present[] = {DIVID_ISAS(DIVID_TEST)};
  const char* wanted = std::getenv("DIVID_CPU_ISA");
  std::string choices;
  int best = 0;
  for (int isa = 0; isa < int(std::size(kNames)); ++isa) {
    if (!present[isa]) continue;
    if (wanted && std::string(wanted) == kNames[isa]) return isa;
    choices += std::string(isa ? ", " : "") + kNames[isa];
    best = isa;
  }
  if (!wanted || !*wanted) return best;
  throw std::invalid_argument(std::string("DIVID_CPU_ISA is '") + wanted + "'; this processor has " + choices);
}

int chosen() {
  static const int isa = choose();
  return isa;
}

}  // namespace

const char* cpu::isa_name() { return kNames[chosen()]; }

#define DIVID_DEFINE_KERNEL(Params, table)                                     \
  template <>                                                                  \
  size_t workspace_bytes<Cpu, Params>(const Params& params, int32_t workers) { \
    return table<Params>[chosen()].workspace_bytes(params, workers);           \
  }                                                                            \
  template <>                                                                  \
  void run<Cpu, Params>(const Params& params, const Launch& launch) {          \
    table<Params>[chosen()].run(params, launch);                               \
  }

DIVID_DEFINE_KERNEL(FrameScoresParams, kFloatKernels)
DIVID_DEFINE_KERNEL(DualAttentionParams, kFloatKernels)
DIVID_DEFINE_KERNEL(DualAttentionBackwardParams, kFloatKernels)
DIVID_DEFINE_KERNEL(AddRmsNormParams, kFloatKernels)
DIVID_DEFINE_KERNEL(SwiGluParams, kFloatKernels)
DIVID_DEFINE_KERNEL(RotateParams, kFloatKernels)
DIVID_DEFINE_KERNEL(RouteParams, kFloatKernels)
DIVID_DEFINE_KERNEL(Int8QuantizeParams, kInt8Kernels)
DIVID_DEFINE_KERNEL(Int8LinearParams, kInt8Kernels)
DIVID_DEFINE_KERNEL(Int8BlockParams, kInt8Kernels)
DIVID_DEFINE_KERNEL(Int8ProductsParams, kInt8Kernels)

}  // namespace divid
