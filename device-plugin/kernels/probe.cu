// The kernel with which the device plugin tests a GPU's memory.
#include "hardware.cuh"

// src/probe/memory.rs mirrors this.
struct Sweep {
  unsigned* words;
  unsigned* matches;  // One count for each thread.
  unsigned word_count;
  unsigned thread_count;
  unsigned expected_seed;
  unsigned next_seed;
};

// Counts the words that hold the pattern of one seed, and leaves the pattern of another. Each word's
// pattern differs, so that two addresses that reach one cell are found too.
KERNEL(sweep_memory, Sweep, 256) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned matches = 0;
  for (unsigned i = thread; i < args.word_count; i += args.thread_count) {
    const unsigned pattern = i * 2654435761u;
    matches += args.words[i] == (pattern ^ args.expected_seed);
    args.words[i] = pattern ^ args.next_seed;
  }
  args.matches[thread] = matches;
}
