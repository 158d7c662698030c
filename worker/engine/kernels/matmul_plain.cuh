// A product with no tensor cores: for F32 weights, odd shapes, and GPUs before Ampere.
// A warp makes two outputs for up to eight rows.
#pragma once
#include "product.cuh"

constexpr int PLAIN_WARPS = 4, PLAIN_ROWS = 8;

template <Precision P>
DEVICE void load_eight(const void* items, u64 index, float (&values)[8]) {
  if (P == F32) {
    const float4* from = reinterpret_cast<const float4*>(static_cast<const float*>(items) + index);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float4 v = from[i];
      values[4 * i] = v.x, values[4 * i + 1] = v.y, values[4 * i + 2] = v.z, values[4 * i + 3] = v.w;
    }
  } else {
    const uint4 v = *reinterpret_cast<const uint4*>(static_cast<const u16*>(items) + index);
    const u32 pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = widen(P, pairs[i / 2] >> (i % 2 * 16));
  }
}

template <Precision P>
DEVICE void plain_product(const Product& p) {
  const int lane = threadIdx.x % WARP;
  const int output = 2 * (blockIdx.x * PLAIN_WARPS + threadIdx.x / WARP);
  const int first_row = blockIdx.y * PLAIN_ROWS, rows = min(PLAIN_ROWS, p.rows - first_row);
  const u64 even_offset = p.weight_offset(output), odd_offset = p.weight_offset(output + 1);
  float2 sums[PLAIN_ROWS] = {};
  for (int input = 8 * lane; input < p.inputs; input += 8 * WARP) {
    float even[8], odd[8], x[8];
    load_eight<P>(p.w, even_offset + input, even);
    load_eight<P>(p.w, odd_offset + input, odd);
#pragma unroll
    for (int row = 0; row < PLAIN_ROWS; row++) {
      if (row >= rows) break;
      load_eight<P>(p.x, p.input_offset(first_row + row) + input, x);
#pragma unroll
      for (int i = 0; i < 8; i++) sums[row].x += x[i] * even[i], sums[row].y += x[i] * odd[i];
    }
  }
  float2 mine = {};
#pragma unroll
  for (int row = 0; row < PLAIN_ROWS; row++) {
    if (row >= rows) break;
    const float2 total = {across_lanes(sums[row].x, Add()), across_lanes(sums[row].y, Add())};
    if (lane == row) mine = total;
  }
  if (lane < rows) p.write<P>(first_row + lane, output, mine.x, mine.y);
}

KERNEL(matmul_plain_bf16, Product, PLAIN_WARPS * WARP) { plain_product<BF16>(args); }
KERNEL(matmul_plain_f16, Product, PLAIN_WARPS * WARP) { plain_product<F16>(args); }
KERNEL(matmul_plain_f32, Product, PLAIN_WARPS * WARP) { plain_product<F32>(args); }
