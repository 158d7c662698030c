// Runs CUDA kernels on the host: one block at a time, with a fiber for each of its threads.
#pragma once
#include <cstddef>
#include <vector>

namespace emulator {

struct Dimensions {
  unsigned x, y, z;
};

struct Kernel {
  const char* name;
  size_t args_bytes;
  unsigned max_threads;
  void (*body)(const void* args);
};

bool add_kernel(Kernel kernel);
const Kernel* find_kernel(const char* name);

struct Launch {
  const Kernel* kernel;
  Dimensions grid;
  unsigned threads;
  size_t shared_bytes;
  std::vector<char> args;
};

// Each warp runs as far as it can before the next starts, so a missing barrier gives a wrong
// result in one order or the other. False if threads wait for each other for ever.
bool run(const Launch& launch, bool reversed);

// Memory that reads as NaN until it is written, and ends at a page that cannot be touched.
void* allocate_guarded(size_t bytes);
void free_guarded(void* start, size_t bytes);

// What follows is for the running kernel.

extern Dimensions thread_index, block_index, block_size;
extern void* dynamic_shared;

void sync_block();

// Waits for all 32 lanes. The last to come gets every lane's `data`, and the others, who go on
// only after it, get null.
void* const* meet_warp(void* data);

struct Piece {
  unsigned words[4];
};

// An asynchronous copy lands as late as it may: when it is waited for.
void queue_copy(void* to, Piece piece);
void commit_copies();
void await_copies(size_t groups_left);

}  // namespace emulator
