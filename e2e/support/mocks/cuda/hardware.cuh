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
inline float __fmul_rn(float a, float b) { return a * b; }
inline uint4 load_streaming(const uint4* from) { return *from; }
template <typename T>
void atomicAdd(T* to, T value) { *to += value; }
template <typename T>
T __ldg(const T* from) { return *from; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long bytes = low | static_cast<unsigned long long>(high) << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// Without branches, so that loops over it use vectors.
inline float f16_to_float(unsigned short bits) {
  // Moved into a float's fields, a half is too small by the difference of the two biases. A
  // subnormal is made as a normal number with an extra leading one, which is then taken off.
  const unsigned exponent = bits & 0x7c00, is_subnormal = -(exponent == 0), is_infinite = -(exponent == 0x7c00);
  const unsigned moved = ((bits & 0x7fff) << 13) + (112 << 23) + (is_subnormal & 1 << 23) + (is_infinite & 112 << 23);
  const float size = __uint_as_float(moved) - __uint_as_float(is_subnormal & 113 << 23);
  return __uint_as_float(__float_as_uint(size) | (bits & 0x8000u) << 16);
}

inline unsigned short float_to_f16(float value) {
  const unsigned sign = std::signbit(value) ? 0x8000 : 0, bits = __float_as_uint(fabsf(value));
  if (!(fabsf(value) < 65520.0f)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  // Beside one half, a float's last bit is worth as much as a subnormal half's.
  if (fabsf(value) < 0x1p-14f) return sign | (__float_as_uint(fabsf(value) + 0.5f) - __float_as_uint(0.5f));
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline unsigned bf16_pair(float low, float high) {
  const auto one = [](float value) -> unsigned {
    const unsigned bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return one(low) | one(high) << 16;
}

inline unsigned rescale_pair(unsigned a, unsigned b, unsigned scale, unsigned offset) {
  const auto one = [&](int shift) -> unsigned {
    const float difference = f16_to_float(float_to_f16(f16_to_float(a >> shift) - f16_to_float(b >> shift)));
    return float_to_f16(difference * f16_to_float(scale >> shift) + f16_to_float(offset >> shift));
  };
  return one(0) | one(16) << 16;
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
    // A's 16 rows and then B's 8 columns, each of 16 inputs.
    unsigned short halves[24][16];
    for (int i = 0; i < 32; i++) {
      const int g = i / 4, input = i % 4 * 2;
      for (int r = 0; r < 4; r++) std::memcpy(&halves[g + r % 2 * 8][input + r / 2 * 8], &lane(i).a[r], 4);
      for (int r = 0; r < 2; r++) std::memcpy(&halves[16 + g][input + r * 8], &lane(i).b[r], 4);
    }
    float values[24][16], b[16][8];
    for (int i = 0; i < 24; i++) {
      for (int input = 0; input < 16; input++) values[i][input] = WIDEN(halves[i][input]);
    }
    for (int i = 0; i < 16 * 8; i++) b[i / 8][i % 8] = values[16 + i % 8][i / 8];
    for (int row = 0; row < 16; row++) {
      typedef float Four __attribute__((vector_size(16), aligned(4)));
      Four sums[2] = {};
      for (int input = 0; input < 16; input++) {
        sums[0] += values[row][input] * *reinterpret_cast<Four*>(b[input]);
        sums[1] += values[row][input] * *reinterpret_cast<Four*>(b[input] + 4);
      }
      for (int column = 0; column < 8; column++) {
        lane(row % 8 * 4 + column / 2).c[row / 8 * 2 + column % 2] += sums[column / 4][column % 4];
      }
    }
  });
  c = {mine.c[0], mine.c[1], mine.c[2], mine.c[3]};
}

inline float bf16_to_float(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
constexpr auto mma_bf16 = emulated_mma<bf16_to_float>;
constexpr auto mma_f16 = emulated_mma<f16_to_float>;
