// Shared memory and cp.async at their least forgiving, and the checks on every access.
#include <algorithm>
#include <cstring>

#include "parts.h"

namespace divid::emulator {

std::vector<Buffer> buffers;

namespace {

constexpr int kNaNByte = 0xff;  // Repeated, it is a NaN in every format.

struct Copy {
  void* target;
  const void* source;  // null for zeros
  int bytes;
};

alignas(128) unsigned char shared_bytes[gpu::kMaxSharedBytes];
Buffer shared{shared_bytes, 0, true, true};
std::vector<Copy> pending[kThreads];
bool stored;

bool holds(const Buffer& buffer, const void* address, int bytes) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(buffer.start);
  return bytes <= buffer.bytes && offset <= static_cast<uintptr_t>(buffer.bytes - bytes);
}

void check(const void* site, Access kind, const void* address, int bytes, int alignment) {
  if (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) fault("misaligned access");
  if (kind == Access::kShared || kind == Access::kSharedAtomic) {
    if (!holds(shared, address, bytes)) fault("out-of-bounds access to shared memory");
  } else {
    const bool writes = kind == Access::kGlobalStore;
    const auto allows = [&](const Buffer& b) { return (writes ? b.writable : b.readable) && holds(b, address, bytes); };
    if (std::none_of(buffers.begin(), buffers.end(), allows)) {
      fault(writes ? "out-of-bounds store to global memory" : "out-of-bounds load from global memory");
    }
    stored |= writes;
  }
  if (options.count) note_access(site, kind, address, bytes);
}

}  // namespace

void begin_block(int bytes) {
  shared.bytes = bytes;
  std::memset(shared_bytes, kNaNByte, bytes);
  for (auto& copies : pending) copies.clear();
  stored = false;
}

bool has_pending_copies() { return !pending[position.thread].empty(); }
bool block_has_stored() { return stored; }

void* shared_memory(size_t bytes) {
  if (!holds(shared, shared_bytes, bytes)) fault("the kernel uses more shared memory than its launch asked for");
  return shared_bytes;
}

void check_access(Access kind, const void* address, int bytes, int alignment) {
  check(__builtin_return_address(0), kind, address, bytes, alignment);
}

// A real copy lands at any time before its wait. So here the old data goes at once, and the new comes at the last
// moment.
void start_copy(void* target, const void* source, int bytes, bool present) {
  check(__builtin_return_address(0), Access::kShared, target, bytes, bytes);
  if (present) check(__builtin_return_address(0), Access::kCopySource, source, bytes, bytes);
  std::memset(target, kNaNByte, bytes);
  pending[position.thread].push_back({target, present ? source : nullptr, bytes});
}

void finish_copies() {
  for (const auto& [target, source, bytes] : pending[position.thread]) {
    source ? std::memcpy(target, source, bytes) : std::memset(target, 0, bytes);
  }
  pending[position.thread].clear();
}

}  // namespace divid::emulator
