// A function that can pause and be resumed.
#pragma once
#include <cstdint>

#if defined(__x86_64__)

// swapcontext makes a system call at each switch, which is many times slower than this.
extern "C" void switch_stacks(void** save, void* load);
asm(".pushsection .text\n"
    "switch_stacks:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection");

class Fiber {
 public:
  // `entry` must end in a pause that is never resumed.
  void restart(void (*entry)()) {
    // Six registers, the address to return to, and a word that aligns the stack as a call would.
    void** frame = stack_ + WORDS - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    inside_ = frame;
  }
  void resume() { switch_stacks(&outside_, inside_); }
  void pause() { switch_stacks(&inside_, outside_); }

 private:
  static constexpr int WORDS = 4096;
  alignas(16) void* stack_[WORDS];
  void *inside_, *outside_;
};

#else
#include <ucontext.h>

class Fiber {
 public:
  void restart(void (*entry)()) {
    getcontext(&inside_);
    inside_.uc_stack.ss_sp = stack_;
    inside_.uc_stack.ss_size = sizeof stack_;
    makecontext(&inside_, entry, 0);
  }
  void resume() { swapcontext(&outside_, &inside_); }
  void pause() { swapcontext(&inside_, &outside_); }

 private:
  alignas(16) char stack_[32768];
  ucontext_t inside_, outside_;
};

#endif
