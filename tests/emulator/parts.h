// What the parts of the emulator ask of each other.
#pragma once

#include "device.h"
#include "types.cuh"

namespace divid::emulator {

using gpu::kLanes;
using gpu::kThreads;
using gpu::kWarps;

// memory.cpp
void begin_block(int shared_bytes);
bool has_pending_copies();
bool block_has_stored();

// traffic.cpp: a warp's lanes run one after another, so their accesses are collected and then counted together.
void note_access(const void* site, Access kind, const void* address, int bytes);
void count_accesses(LaunchRecord& record);

// instructions.cpp: returns the fault, if there is one.
const char* execute_for_warp(Instruction instruction, int detail, Registers* lanes);

}  // namespace divid::emulator
