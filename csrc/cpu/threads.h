// Runs tasks on several threads. No result may depend on which thread takes which task.
#pragma once

#include <atomic>
#include <cstdint>

namespace divid::cpu {

// Calls `function(argument)` on up to `workers` threads, this one among them, and waits for all.
void run_on_threads(int workers, void (*function)(void*), void* argument);

// Waking the other threads costs about as much as this many multiply-adds.
constexpr double kLeastParallelWork = 2e5;

inline int workers_for(double multiply_adds, int workers) { return multiply_adds < kLeastParallelWork ? 1 : workers; }

// Calls `body(task, worker)` for each task, in order of starting. `body` must not throw.
template <class Body>
void parallel_for(int64_t tasks, int workers, const Body& body) {
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_worker{0};
  auto work = [&] {
    const int worker = next_worker++;
    for (int64_t task; (task = next_task++) < tasks;) body(task, worker);
  };
  if (workers <= 1 || tasks <= 1) return work();
  run_on_threads(workers, [](void* closure) { (*static_cast<decltype(work)*>(closure))(); }, &work);
}

}  // namespace divid::cpu
