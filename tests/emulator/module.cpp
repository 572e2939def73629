// The emulated CUDA back end as a Python module with the interface of the real one.
#include <cstring>
#include <mutex>

#include "bindings.h"
#include "buffers.h"

namespace divid {

struct Emulated;
static std::mutex device_in_use;

template <class Backend, class Params>
size_t workspace_bytes(const Params& params, int32_t workers) {
  return workspace_bytes<Cuda>(params, workers);
}

template <class Backend, class Params>
void run(const Params& params, const Launch& launch) {
  const std::lock_guard lock(device_in_use);
  const int64_t bytes = workspace_bytes<Cuda>(params, launch.workers);
  emulator::buffers = emulator::buffers_of(params);
  emulator::buffers.push_back({launch.workspace, bytes, true, true});
  // What a kernel fails to write must not look right by chance. A survey writes little, and does not look.
  for (const emulator::Buffer& buffer : emulator::buffers) {
    const bool spoil = buffer.writable && buffer.bytes > 0 && !emulator::options.survey;
    if (spoil) std::memset(const_cast<void*>(buffer.start), 0xff, buffer.bytes);
  }
  run<Cuda>(params, launch);
}

}  // namespace divid

PYBIND11_MODULE(emulator, module) {
  using namespace divid::emulator;
  divid::bind_backend<divid::Emulated>(module, "cuda");
  module.def("reset", [](bool reverse, bool count, bool survey, bool allow_nan) {
    options = {reverse, count, survey, allow_nan};
    launches.clear();
  });
  module.def("launches", [] {
    const auto traffic = [](GlobalTraffic t) { return pybind11::make_tuple(t.bytes, t.sectors); };
    pybind11::list records;
    for (const LaunchRecord& r : launches) {
      records.append(pybind11::make_tuple(r.name, r.blocks, r.shared_bytes, r.blocks_with_mma, r.blocks_with_store,
                                          r.mmas, r.shared_requests, r.bank_conflicts, traffic(r.copies),
                                          traffic(r.loads), traffic(r.stores)));
    }
    return records;
  });
}
