// The sources in simd/ are compiled once for each instruction set, each time into the namespace DIVID_ISA.
#pragma once

#include "params.h"

namespace divid::cpu {

// The instruction set in use: the one that DIVID_CPU_ISA names, or else the widest that this processor has.
const char* isa_name();

#define DIVID_DECLARE_ISA(isa)                                         \
  namespace isa {                                                      \
  size_t workspace_bytes(const FrameScoresParams&, int32_t);           \
  size_t workspace_bytes(const DualAttentionParams&, int32_t);         \
  size_t workspace_bytes(const DualAttentionBackwardParams&, int32_t); \
  void run(const FrameScoresParams&, const Launch&);                   \
  void run(const DualAttentionParams&, const Launch&);                 \
  void run(const DualAttentionBackwardParams&, const Launch&);         \
  }

DIVID_DECLARE_ISA(baseline)
DIVID_DECLARE_ISA(avx2)
DIVID_DECLARE_ISA(avx512)

#undef DIVID_DECLARE_ISA

}  // namespace divid::cpu
