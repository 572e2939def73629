// PyTorch's OpenMP threads spin for milliseconds after each of its operators, and a second pool would fight them for
// the cores. So we borrow them, through the runtime that is already loaded: linking one could bring in a second.
#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <system_error>
#include <thread>
#include <vector>

namespace divid::cpu {
namespace {

// GNU's entry point, which LLVM's and Intel's runtimes also export.
using OpenMpParallel = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

// A forked child has lost the pool's threads, and GNU's runtime would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_on_threads(int workers, void (*function)(void*), void* argument) {
  static const auto openmp = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (openmp && !forked) return openmp(function, argument, workers, 0);

  std::vector<std::thread> threads;
  threads.reserve(workers - 1);
  try {
    for (int worker = 1; worker < workers; ++worker) threads.emplace_back(function, argument);
  } catch (const std::system_error&) {
    // The threads that did start take every task, with the same result.
  }
  function(argument);
  for (auto& thread : threads) thread.join();
}

}  // namespace divid::cpu
