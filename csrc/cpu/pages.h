// Asks for huge pages under large outputs, as NumPy does under its arrays.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace divid::cpu {

// A large tensor is fresh memory, and faulting it in 4 KB at a time takes several times longer than filling it.
// Call this only for memory that is about to be written in full. It is a hint, so a refusal changes nothing.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = (reinterpret_cast<uintptr_t>(memory) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t stop = (reinterpret_cast<uintptr_t>(memory) + bytes) / kHugePage * kHugePage;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

}  // namespace divid::cpu
