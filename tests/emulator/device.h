// The emulated device. Each CUDA thread is a fiber, and a warp runs from one barrier to the next before another starts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace divid::emulator {

// What the host sees

constexpr int kSurveyedBlocks = 128;

struct Options {
  bool reverse = false;  // Run blocks, warps and lanes from last to first.
  bool count = false;    // Count bank conflicts and sectors, which is slow.
  // Only count working blocks, quickly, with no valid results: a block ends at its first mma, and a launch without any
  // once kSurveyedBlocks have stored something.
  bool survey = false;
  bool allow_nan = false;  // Let NaN into an mma.
};

struct GlobalTraffic {
  int64_t bytes = 0, sectors = 0;  // both summed over a warp's requests; a sector is 32 bytes
};

struct LaunchRecord {
  std::string name;
  int64_t blocks = 0, shared_bytes = 0;
  int64_t blocks_with_mma = 0, blocks_with_store = 0, mmas = 0;
  int64_t shared_requests = 0, bank_conflicts = 0;
  GlobalTraffic copies, loads, stores;
};

// Global memory that kernels may touch.
struct Buffer {
  const void* start;
  int64_t bytes;
  bool readable, writable;
};

extern Options options;
extern std::vector<Buffer> buffers;
extern std::vector<LaunchRecord> launches;

// Runs every thread of a grid to its end. A fault throws std::runtime_error.
void launch(const char* name, unsigned blocks, int shared_bytes, const std::function<void()>& thread);

// What a kernel's thread sees

// The operands of an instruction of the whole warp, and then its results.
struct Registers {
  uint64_t value;
  const void* row;
  uint32_t a[4], b[2];
  float c[4];
};

struct Position {
  unsigned block, thread;
  Registers* registers;
};

extern Position position;

enum class Instruction {
  kExit,
  kBarrier,
  kShuffle,
  kBallot,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kMmaBFloat16,
  kMmaFloat16,
};

// Returns once the warp, or for a barrier the block, has executed it. All of them must give the same `detail`: a
// barrier's line, or a shuffle's lanes.
void execute(Instruction instruction, int detail = 0);

// Ends the launch with an error that names the running thread.
[[noreturn]] void fault(const char* message);

enum class Access { kGlobalLoad, kGlobalStore, kCopySource, kShared, kSharedAtomic };

void* shared_memory(size_t bytes);
void check_access(Access kind, const void* address, int bytes, int alignment);
void start_copy(void* target, const void* source, int bytes, bool present);
void finish_copies();

}  // namespace divid::emulator
