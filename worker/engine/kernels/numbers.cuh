// Number formats, and sums across a warp or a block.
#pragma once
#include <hardware.cuh>

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float F16_MAX = 65504.0f;

enum Precision : int { BF16, F16, F32 };

DEVICE u16 float_to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

DEVICE float widen(Precision precision, u16 bits) {
  return precision == BF16 ? __uint_as_float(u32(bits) << 16) : f16_to_float(bits);
}

// F16 saturates instead of overflowing. NaN stays NaN.
DEVICE u16 narrow(Precision precision, float value) {
  if (precision == BF16) return float_to_bf16(value);
  return float_to_f16(value > F16_MAX ? F16_MAX : value < -F16_MAX ? -F16_MAX : value);
}

DEVICE u32 narrow_pair(Precision precision, float low, float high) {
  return narrow(precision, low) | u32(narrow(precision, high)) << 16;
}

DEVICE float load(Precision precision, const void* items, u64 index) {
  if (precision == F32) return static_cast<const float*>(items)[index];
  return widen(precision, static_cast<const u16*>(items)[index]);
}

DEVICE void store(Precision precision, void* items, u64 index, float value) {
  if (precision == F32) {
    static_cast<float*>(items)[index] = value;
  } else {
    static_cast<u16*>(items)[index] = narrow(precision, value);
  }
}

struct Add {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Combines the values of each LANES neighbouring lanes, and gives all of them the result.
template <int LANES = WARP, typename T, typename Combine>
DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// The same across a block. Zero must leave a value unchanged when they are combined.
template <typename T, typename Combine>
DEVICE T across_block(T value, Combine combine) {
  __shared__ T warps[WARP];
  const u32 lane = threadIdx.x % WARP;
  value = across_lanes(value, combine);
  __syncthreads();  // An earlier call may still be reading.
  if (lane == 0) warps[threadIdx.x / WARP] = value;
  __syncthreads();
  return across_lanes(lane < blockDim.x / WARP ? warps[lane] : T(0), combine);
}
