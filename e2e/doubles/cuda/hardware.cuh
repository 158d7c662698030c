// Stands in for the engine's hardware.cuh, so that its kernels compile as ordinary C++.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator.h"

#define KERNEL(name, Args, threads)                                                         \
  static void name##_body(const Args args);                                                 \
  static const bool name##_registered = emulator::add_kernel(                               \
      {#name, sizeof(Args), threads,                                                        \
       [](const void* args) { name##_body(*static_cast<const Args*>(args)); }});            \
  static void name##_body(const Args args)

#define DEVICE inline
// One block runs at a time.
#define __shared__ static
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define __syncthreads emulator::sync_block
#define __expf expf

using std::min;

// Aligned as on a GPU, so that the alignment sanitizer traps what a GPU would fault on.
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <typename To, typename From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline void atomicAdd(float* to, float value) { *to += value; }
inline uint4 __ldg(const uint4* from) { return *from; }
inline uint4 load_streaming(const uint4* from) { return *from; }

inline float f16_to_float(unsigned short bits) {
  // Moved into a float's fields, a half is too small by the difference of the two biases.
  const bool finite = (bits & 0x7c00) != 0x7c00;
  const float size = finite ? __uint_as_float((bits & 0x7fff) << 13) * 0x1p112f : bits & 0x3ff ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

inline unsigned short float_to_f16(float value) {
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  if (!(fabsf(value) < 65520.0f)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = std::max(ilogbf(value), -14);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(value), 10 - exponent)));
}

inline uint4* dynamic_shared() { return static_cast<uint4*>(emulator::dynamic_shared); }
inline void copy_async(uint4* shared, const uint4* global) { emulator::queue_copy(shared, same_bits<emulator::Piece>(*global)); }
inline void commit_copies() { emulator::commit_copies(); }
template <int PENDING>
void await_copies() { emulator::await_copies(PENDING); }

// Waits for the whole warp, then has one lane run `work` on every lane's `mine`.
template <typename Lane, typename Work>
void with_warp(Lane& mine, Work work) {
  if (void* const* lanes = emulator::meet_warp(&mine)) work([lanes](int lane) -> Lane& { return *static_cast<Lane*>(lanes[lane]); });
}

template <typename T>
T __shfl_sync(unsigned, T value, int from) {
  struct { T value, result; int from; } mine = {value, {}, from};
  with_warp(mine, [](auto lane) {
    for (int i = 0; i < 32; i++) lane(i).result = lane(lane(i).from % 32).value;
  });
  return mine.result;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ distance);
}

inline uint4 load_matrices(const uint4* shared_row) {
  struct { unsigned row[4], result[4]; } mine = {{shared_row->x, shared_row->y, shared_row->z, shared_row->w}, {}};
  with_warp(mine, [](auto lane) {
    for (int i = 0; i < 32; i++) {
      for (int matrix = 0; matrix < 4; matrix++) lane(i).result[matrix] = lane(8 * matrix + i / 4).row[i % 4];
    }
  });
  return {mine.result[0], mine.result[1], mine.result[2], mine.result[3]};
}

template <float (*WIDEN)(unsigned short)>
void emulated_mma(float4& c, uint4 a, unsigned b0, unsigned b1) {
  struct { unsigned a[4], b[2]; float c[4]; } mine = {{a.x, a.y, a.z, a.w}, {b0, b1}, {c.x, c.y, c.z, c.w}};
  with_warp(mine, [](auto lane) {
    float a[16][16], b[8][16];
    for (int i = 0; i < 32; i++) {
      for (int half = 0; half < 2; half++) {
        const int g = i / 4, input = i % 4 * 2 + half;
        for (int r = 0; r < 4; r++) a[g + r % 2 * 8][input + r / 2 * 8] = WIDEN(lane(i).a[r] >> 16 * half);
        for (int r = 0; r < 2; r++) b[g][input + r * 8] = WIDEN(lane(i).b[r] >> 16 * half);
      }
    }
    for (int i = 0; i < 32; i++) {
      for (int r = 0; r < 4; r++) {
        float sum = 0.0f;
        for (int input = 0; input < 16; input++) sum += a[i / 4 + r / 2 * 8][input] * b[i % 4 * 2 + r % 2][input];
        lane(i).c[r] += sum;
      }
    }
  });
  c = {mine.c[0], mine.c[1], mine.c[2], mine.c[3]};
}

inline float bf16_to_float(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
constexpr auto mma_bf16 = emulated_mma<bf16_to_float>;
constexpr auto mma_f16 = emulated_mma<f16_to_float>;
