#include "fiber.h"

#include <cstdint>

#if defined(__x86_64__) && defined(__ELF__) && !defined(DIVID_USE_UCONTEXT)
#define DIVID_OWN_SWITCH
#else
#include <ucontext.h>
#endif

// Null unless AddressSanitizer is in the process.
extern "C" __attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(void*, size_t);

#ifdef DIVID_OWN_SWITCH
// swapcontext makes a system call each time, for the signal mask, and a kernel switches every few instructions.
extern "C" void divid_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl divid_switch_stacks
  .hidden divid_switch_stacks
divid_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace divid::emulator {

struct Fiber::State {
  // Not a power of two, or the tops of all stacks would compete for the same lines of the cache.
  static constexpr size_t kWords = (256 * 1024 + 1088) / sizeof(void*);
  alignas(16) void* stack[kWords];
#ifdef DIVID_OWN_SWITCH
  void* top;
#else
  ucontext_t context;
#endif
};

Fiber::Fiber() : state_(new State) {}
Fiber::~Fiber() = default;

void Fiber::restart(void (*entry)()) {
  // Frames that never returned have left their red zones behind.
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(state_->stack, sizeof(state_->stack));
#ifdef DIVID_OWN_SWITCH
  // From the top down: no caller, the address at which to go on, and six registers.
  void** end = state_->stack + State::kWords;
  end[-1] = nullptr;
  end[-2] = reinterpret_cast<void*>(entry);
  state_->top = end - 8;
#else
  getcontext(&state_->context);
  state_->context.uc_stack.ss_sp = state_->stack;
  state_->context.uc_stack.ss_size = sizeof(state_->stack);
  makecontext(&state_->context, entry, 0);
#endif
}

void Fiber::switch_to(Fiber& next) {
#ifdef DIVID_OWN_SWITCH
  divid_switch_stacks(&state_->top, next.state_->top);
#else
  swapcontext(&state_->context, &next.state_->context);
#endif
}

}  // namespace divid::emulator
