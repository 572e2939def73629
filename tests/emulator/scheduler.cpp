// Runs the threads of a grid, and checks that they agree at each barrier and instruction of the whole warp.
#include <cstdlib>
#include <stdexcept>

#include "fiber.h"
#include "parts.h"

namespace divid::emulator {

Options options;
std::vector<LaunchRecord> launches;
Position position;

namespace {

struct Stop {
  Instruction instruction;
  int detail;

  bool operator!=(const Stop& other) const { return instruction != other.instruction || detail != other.detail; }

  std::string describe() const {
    if (instruction == Instruction::kExit) return "the end of the kernel";
    if (instruction == Instruction::kBarrier) return "the barrier on line " + std::to_string(detail);
    if (instruction == Instruction::kShuffle) return "a shuffle by " + std::to_string(detail);
    if (instruction == Instruction::kBallot) return "a ballot";
    return instruction < Instruction::kMmaBFloat16 ? "an ldmatrix" : "an mma";
  }
};

Fiber scheduler, fibers[kThreads];
Registers registers[kThreads];
Stop stops[kThreads];
const std::function<void()>* thread_body;
const char* thread_fault;
bool block_has_mma;

int in_order(int index, int count) { return options.reverse ? count - 1 - index : index; }

void enter(Fiber& running, int thread) {
  position.thread = thread;
  position.registers = &registers[thread];
  running.switch_to(fibers[thread]);
}

void run_thread() {
  (*thread_body)();
  if (has_pending_copies()) fault("the thread ends with a cp.async in flight");
  execute(Instruction::kExit);
}

[[noreturn]] void fail(const std::string& message) {
  throw std::runtime_error(launches.back().name + ", block " + std::to_string(position.block) + ": " + message);
}

void check_agreement(int first, int count, const char* problem) {
  for (int thread = first + 1; thread < first + count; ++thread) {
    if (stops[thread] != stops[first]) {
      fail(problem + (": thread " + std::to_string(first)) + " is at " + stops[first].describe() + ", thread " +
           std::to_string(thread) + " at " + stops[thread].describe());
    }
  }
}

// Runs a warp to its next barrier or its end. Returns false if a survey has seen enough of the block.
bool run_warp(int warp, LaunchRecord& record) {
  const int first = warp * kLanes;
  while (true) {
    enter(scheduler, first + in_order(0, kLanes));
    if (options.count) count_accesses(record);
    if (thread_fault) fail("thread " + std::to_string(position.thread) + ": " + thread_fault);
    check_agreement(first, kLanes, "a warp has diverged");
    const auto [instruction, detail] = stops[first];
    if (instruction == Instruction::kExit || instruction == Instruction::kBarrier) return true;
    if (instruction >= Instruction::kMmaBFloat16) {
      block_has_mma = true;
      if (options.survey) return false;
      ++record.mmas;
    }
    if (const char* problem = execute_for_warp(instruction, detail, registers + first)) {
      fail("warp " + std::to_string(warp) + ": " + problem);
    }
  }
}

void run_block(LaunchRecord& record) {
  for (Fiber& fiber : fibers) fiber.restart(run_thread);
  do {
    for (int warp = 0; warp < kWarps; ++warp) {
      if (!run_warp(in_order(warp, kWarps), record)) return;
    }
    check_agreement(0, kThreads, "not all threads reach a barrier");
  } while (stops[0].instruction == Instruction::kBarrier);
}

}  // namespace

void execute(Instruction instruction, int detail) {
  const int thread = position.thread;
  stops[thread] = {instruction, detail};
  if (thread % kLanes == in_order(kLanes - 1, kLanes)) {
    fibers[thread].switch_to(scheduler);
  } else {
    enter(fibers[thread], options.reverse ? thread - 1 : thread + 1);
  }
}

// An exception cannot leave a fiber, so the scheduler throws it.
void fault(const char* message) {
  thread_fault = message;
  fibers[position.thread].switch_to(scheduler);
  std::abort();
}

void launch(const char* name, unsigned blocks, int shared_bytes, const std::function<void()>& thread) {
  LaunchRecord& record = launches.emplace_back();
  record.name = name;
  record.blocks = blocks;
  record.shared_bytes = shared_bytes;
  thread_body = &thread;
  thread_fault = nullptr;
  position.block = 0;
  if (blocks == 0 || blocks > unsigned{gpu::kMaxInt}) fail("a grid needs from 1 to 2^31 - 1 blocks");
  if (shared_bytes > gpu::kMaxSharedBytes) fail("too much shared memory");
  for (unsigned block = 0; block < blocks; ++block) {
    position.block = in_order(block, blocks);
    block_has_mma = false;
    begin_block(shared_bytes);
    run_block(record);
    record.blocks_with_mma += block_has_mma;
    record.blocks_with_store += block_has_stored();
    if (options.survey && record.blocks_with_mma == 0 && record.blocks_with_store == kSurveyedBlocks) return;
  }
}

}  // namespace divid::emulator
