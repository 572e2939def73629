// The entry points of a back end. `workspace_bytes` reads sizes only, never through a pointer.
#pragma once

#include "params.h"

namespace divid {

struct Cpu;
struct Cuda;

// Each back end specialises these two for each kind of parameters that it serves. A failure throws std::runtime_error.
template <class Backend, class Params>
size_t workspace_bytes(const Params& params, int32_t workers);

template <class Backend, class Params>
void run(const Params& params, const Launch& launch);

#define DIVID_DECLARE_KERNEL(Params)                            \
  template <>                                                   \
  size_t workspace_bytes<Cpu, Params>(const Params&, int32_t);  \
  template <>                                                   \
  size_t workspace_bytes<Cuda, Params>(const Params&, int32_t); \
  template <>                                                   \
  void run<Cpu, Params>(const Params&, const Launch&);          \
  template <>                                                   \
  void run<Cuda, Params>(const Params&, const Launch&);

DIVID_DECLARE_KERNEL(FrameScoresParams)
DIVID_DECLARE_KERNEL(SelectKeyframesParams)
DIVID_DECLARE_KERNEL(SelectKeyframesBackwardParams)
DIVID_DECLARE_KERNEL(DualAttentionParams)
DIVID_DECLARE_KERNEL(DualAttentionBackwardParams)
DIVID_DECLARE_KERNEL(AddRmsNormParams)
DIVID_DECLARE_KERNEL(SwiGluParams)
DIVID_DECLARE_KERNEL(RotateParams)
DIVID_DECLARE_KERNEL(Int8QuantizeParams)
DIVID_DECLARE_KERNEL(Int8LinearParams)
DIVID_DECLARE_KERNEL(Int8BlockParams)
DIVID_DECLARE_KERNEL(Int8ProductsParams)
DIVID_DECLARE_KERNEL(RouteParams)
DIVID_DECLARE_KERNEL(DecodeStepParams)

#undef DIVID_DECLARE_KERNEL

}  // namespace divid
