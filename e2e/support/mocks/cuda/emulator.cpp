#include "emulator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "fiber.h"

namespace emulator {

Dimensions thread_index, block_index, block_size;
void* dynamic_shared;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;

enum class State { Ready, AtWarpMeeting, AtBarrier, Done };

struct Copy {
  void* to;
  Piece piece;
  size_t group;
};

struct Thread {
  Fiber fiber;
  State state;
  std::deque<Copy> copies;
  size_t committed_groups;
};

Thread threads[MAX_THREADS];
void* lane_data[MAX_THREADS];
unsigned lanes_met[MAX_THREADS / WARP];
const Launch* running;

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

Thread& current() { return threads[thread_index.x]; }

void pause_as(State state) {
  current().state = state;
  current().fiber.pause();
}

void thread_main() {
  running->kernel->body(running->args.data());
  pause_as(State::Done);
}

bool run_block(bool reversed) {
  const unsigned count = running->threads;
  for (unsigned i = 0; i < count; i++) {
    threads[i].fiber.restart(thread_main);
    threads[i].state = State::Ready;
    threads[i].copies.clear();
  }
  std::fill(std::begin(lanes_met), std::end(lanes_met), 0);
  const auto any = [&](State state) {
    return std::any_of(threads, threads + count, [&](const Thread& thread) { return thread.state == state; });
  };
  for (;;) {
    for (unsigned first = 0; first < count; first += WARP) {
      for (bool moved = true; moved;) {
        moved = false;
        for (unsigned i = first; i < first + WARP; i++) {
          thread_index.x = reversed ? count - 1 - i : i;
          if (current().state != State::Ready) continue;
          current().fiber.resume();
          moved = true;
        }
      }
    }
    if (any(State::AtWarpMeeting)) return false;
    if (!any(State::AtBarrier)) return true;
    for (unsigned i = 0; i < count; i++) {
      if (threads[i].state == State::AtBarrier) threads[i].state = State::Ready;
    }
  }
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

bool add_kernel(Kernel kernel) {
  kernels().push_back(kernel);
  return true;
}

const Kernel* find_kernel(const char* name) {
  for (const Kernel& kernel : kernels()) {
    if (std::strcmp(kernel.name, name) == 0) return &kernel;
  }
  return nullptr;
}

bool run(const Launch& launch, bool reversed) {
  running = &launch;
  block_size = {launch.threads, 1, 1};
  dynamic_shared = allocate_guarded(launch.shared_bytes);
  const auto [width, height, depth] = launch.grid;
  const unsigned blocks = width * height * depth;
  bool finished = true;
  for (unsigned i = 0; i < blocks && finished; i++) {
    const unsigned block = reversed ? blocks - 1 - i : i;
    block_index = {block % width, block / width % height, block / width / height};
    std::memset(dynamic_shared, 0xff, launch.shared_bytes);
    finished = run_block(reversed);
  }
  free_guarded(dynamic_shared, launch.shared_bytes);
  return finished;
}

void* allocate_guarded(size_t bytes) {
  const size_t page = getpagesize(), usable = round_up(bytes, page);
  void* map = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED) return nullptr;
  char* guard = static_cast<char*>(map) + usable;
  mprotect(guard, page, PROT_NONE);
  return std::memset(guard - round_up(bytes, 16), 0xff, bytes);
}

void free_guarded(void* start, size_t bytes) {
  const size_t page = getpagesize(), usable = round_up(bytes, page);
  munmap(static_cast<char*>(start) + round_up(bytes, 16) - usable, usable + page);
}

void sync_block() { pause_as(State::AtBarrier); }

void* const* meet_warp(void* data) {
  const unsigned warp = thread_index.x / WARP;
  lane_data[thread_index.x] = data;
  if (++lanes_met[warp] < WARP) {
    pause_as(State::AtWarpMeeting);
    return nullptr;
  }
  lanes_met[warp] = 0;
  for (unsigned lane = 0; lane < WARP; lane++) threads[warp * WARP + lane].state = State::Ready;
  return lane_data + warp * WARP;
}

void queue_copy(void* to, Piece piece) {
  // Whoever still reads the old content has no right to.
  std::memset(to, 0xff, sizeof piece);
  current().copies.push_back({to, piece, current().committed_groups});
}

void commit_copies() { current().committed_groups++; }

void await_copies(size_t groups_left) {
  std::deque<Copy>& copies = current().copies;
  for (; !copies.empty() && copies.front().group + groups_left < current().committed_groups; copies.pop_front()) {
    std::memcpy(copies.front().to, &copies.front().piece, sizeof(Piece));
  }
}

}  // namespace emulator
