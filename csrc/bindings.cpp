// The extension `divid._C`.
#include "bindings.h"

#include <string>

#include "cpu/isa.h"

#ifdef DIVID_CUDA_ARCHITECTURES
// Declared here so that the host compiler need not find the toolkit's headers.
extern "C" int cudaGetDeviceCount(int* count);
extern "C" const char* cudaGetErrorString(int error);

// Our runtime is linked statically, and may be too new for a driver that serves PyTorch's.
static std::string cuda_problem() {
  int count = 0;
  const int error = cudaGetDeviceCount(&count);
  return error ? std::string("the CUDA runtime that Divid was built with reports: ") + cudaGetErrorString(error) : "";
}
#endif

PYBIND11_MODULE(_C, extension) {
  auto cpu = divid::bind_backend<divid::Cpu>(extension, "cpu");
  cpu.def("isa", &divid::cpu::isa_name);
  divid::bindings::bind_kernel<divid::Cpu, divid::Int8QuantizeParams>(cpu, "int8_quantize");
  divid::bindings::bind_kernel<divid::Cpu, divid::Int8LinearParams>(cpu, "int8_linear");
  divid::bindings::bind_kernel<divid::Cpu, divid::Int8BlockParams>(cpu, "int8_block");
  divid::bindings::bind_kernel<divid::Cpu, divid::Int8ProductsParams>(cpu, "int8_products");
  divid::bindings::bind_kernel<divid::Cpu, divid::RouteParams>(cpu, "route");
  divid::bindings::bind_kernel<divid::Cpu, divid::DecodeStepParams>(cpu, "decode_step");
#ifdef DIVID_CUDA_ARCHITECTURES
  divid::bind_backend<divid::Cuda>(extension, "cuda");
  extension.attr("cuda_architectures") = DIVID_CUDA_ARCHITECTURES;
  extension.def("cuda_problem", &cuda_problem);
#endif
}
