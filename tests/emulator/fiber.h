// A function with a stack of its own, which runs until it hands over to another.
#pragma once

#include <memory>

namespace divid::emulator {

class Fiber {
 public:
  Fiber();
  ~Fiber();

  // Makes the next switch to this fiber start `entry`, which must not return. Whatever it was doing is dropped.
  void restart(void (*entry)());

  // Called by the code that runs as this fiber. A fiber that was never restarted stands for its thread.
  void switch_to(Fiber& next);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace divid::emulator
