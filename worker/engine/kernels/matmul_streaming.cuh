// A product for a few rows, whose time is the time to read the weights once.
// A block makes 16 outputs. Its warps share out the inputs, and add their sums in a fixed order.
#pragma once
#include "mma.cuh"
#include "product.cuh"

constexpr int STREAMING_WARPS = 8;

template <Precision P, int ROW_TILES>
DEVICE void streaming_product(const Product& p) {
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
  const int first_output = 16 * blockIdx.x;
  // Indices below count 16-byte pieces of eight inputs.
  const uint4* low = static_cast<const uint4*>(p.w) + p.weight_offset(first_output + 2 * g) / 8;
  const uint4* high = static_cast<const uint4*>(p.w) + p.weight_offset(first_output + 2 * g + 1) / 8;
  const uint4* x[ROW_TILES];
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; tile++) {
    x[tile] = static_cast<const uint4*>(p.x) + p.input_offset(8 * tile + g) / 8;
  }

  float4 sums[ROW_TILES] = {};
#pragma unroll 4
  for (int piece = 8 * warp; piece < p.inputs / 8; piece += 8 * STREAMING_WARPS) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int mine = piece + 4 * half + t;
      const uint4 even = load_streaming(low + mine), odd = load_streaming(high + mine);
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; tile++) {
        mma_32_inputs<P>(sums[tile], even, odd, __ldg(x[tile] + mine));
      }
    }
  }

  __shared__ float4 parts[ROW_TILES][STREAMING_WARPS][WARP];
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; tile++) parts[tile][warp][lane] = sums[tile];
  __syncthreads();
  if (warp >= ROW_TILES) return;
  float4 total = {};
#pragma unroll
  for (int from = 0; from < STREAMING_WARPS; from++) {
    const float4 part = parts[warp][from][lane];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  p.write<P>(8 * warp + 2 * t, first_output + 2 * g, total.x, total.z);
  p.write<P>(8 * warp + 2 * t + 1, first_output + 2 * g, total.y, total.w);
}

KERNEL(matmul_streaming_8_bf16, Product, STREAMING_WARPS * WARP) { streaming_product<BF16, 1>(args); }
KERNEL(matmul_streaming_8_f16, Product, STREAMING_WARPS * WARP) { streaming_product<F16, 1>(args); }
KERNEL(matmul_streaming_16_bf16, Product, STREAMING_WARPS * WARP) { streaming_product<BF16, 2>(args); }
KERNEL(matmul_streaming_16_f16, Product, STREAMING_WARPS * WARP) { streaming_product<F16, 2>(args); }
