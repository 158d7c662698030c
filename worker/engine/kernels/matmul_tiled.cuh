// A product for many rows. A block of 2x2 warps makes a square tile of the result, while later
// slices of 64 inputs are copied into shared memory behind it.
#pragma once
#include "mma.cuh"
#include "product.cuh"

constexpr int TILED_THREADS = 4 * WARP;

// A slice's row is eight 16-byte pieces. Mixing in the row spreads a column over all banks.
DEVICE int swizzled(int row, int piece) { return 8 * row + (piece ^ row % 8); }

template <Precision P, int TILE, int STAGES>
DEVICE void tiled_product(const Product& p) {
  constexpr int SQUARES = TILE / 32;          // 16x16 squares along each side of a warp's share.
  constexpr int COPIES = TILE / 16;           // Pieces of each operand that a thread copies.
  constexpr int STAGE_PIECES = 2 * TILE * 8;  // x's rows, then w's.
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int first_row = TILE * blockIdx.x, first_output = TILE * blockIdx.y;
  const int warp_row = warp / 2 * (TILE / 2), warp_output = warp % 2 * (TILE / 2);
  const int slices = p.inputs / 64;

  const int copy_row = threadIdx.x / 8, copy_piece = threadIdx.x % 8;
  u32 x_from[COPIES], w_from[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; i++) {
    x_from[i] = p.input_offset(first_row + 16 * i + copy_row) / 8 + copy_piece;
    w_from[i] = p.weight_offset(first_output + 16 * i + copy_row) / 8 + copy_piece;
  }
  const auto fetch = [&](int slice) {
    if (slice < slices) {
      uint4* to = dynamic_shared() + slice % STAGES * STAGE_PIECES + swizzled(copy_row, copy_piece);
#pragma unroll
      for (int i = 0; i < COPIES; i++) {
        copy_async(to + 16 * 8 * i, static_cast<const uint4*>(p.x) + 8 * slice + x_from[i]);
        copy_async(to + 16 * 8 * i + TILE * 8, static_cast<const uint4*>(p.w) + 8 * slice + w_from[i]);
      }
    }
    commit_copies();
  };

#pragma unroll 1
  for (int slice = 0; slice < STAGES - 1; slice++) fetch(slice);
  float4 sums[SQUARES][2 * SQUARES] = {};
#pragma unroll 1
  for (int slice = 0; slice < slices; slice++) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This slice has arrived, and every warp is done with the one before.
    const uint4* stage = dynamic_shared() + slice % STAGES * STAGE_PIECES;
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const uint4* x_rows = stage + swizzled(warp_row + lane % 16, 2 * step + lane / 16);
      const uint4* w_rows = stage + swizzled(TILE + warp_output + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
      uint4 x[SQUARES], w[SQUARES];
#pragma unroll
      for (int i = 0; i < SQUARES; i++) {
        x[i] = load_matrices(x_rows + 16 * 8 * i);
        w[i] = load_matrices(w_rows + 16 * 8 * i);
      }
      if (step == 0) fetch(slice + STAGES - 1);
#pragma unroll
      for (int i = 0; i < SQUARES; i++) {
#pragma unroll
        for (int j = 0; j < SQUARES; j++) {
          mma<P>(sums[i][2 * j], x[i], w[j].x, w[j].y);
          mma<P>(sums[i][2 * j + 1], x[i], w[j].z, w[j].w);
        }
      }
    }
  }

  // Going through shared memory keeps the writes in whole rows, and their code in one short loop.
  constexpr int PITCH = TILE / 2 + 4;
  static_assert(TILE * PITCH * sizeof(float2) <= STAGES * STAGE_PIECES * sizeof(uint4), "");
  float2* pairs = reinterpret_cast<float2*>(dynamic_shared());
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SQUARES; i++) {
#pragma unroll
    for (int j = 0; j < 2 * SQUARES; j++) {
      float2* to = pairs + (warp_row + 16 * i + lane / 4) * PITCH + warp_output / 2 + 4 * j + lane % 4;
      to[0] = {sums[i][j].x, sums[i][j].y};
      to[8 * PITCH] = {sums[i][j].z, sums[i][j].w};
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < TILE * TILE / 2; i += TILED_THREADS) {
    const int row = i / (TILE / 2), pair = i % (TILE / 2);
    const float2 sum = pairs[row * PITCH + pair];
    p.write<P>(first_row + row, first_output + 2 * pair, sum.x, sum.y);
  }
}

KERNEL(matmul_tiled_32_bf16, Product, TILED_THREADS) { tiled_product<BF16, 32, 6>(args); }
KERNEL(matmul_tiled_32_f16, Product, TILED_THREADS) { tiled_product<F16, 32, 6>(args); }
KERNEL(matmul_tiled_64_bf16, Product, TILED_THREADS) { tiled_product<BF16, 64, 4>(args); }
KERNEL(matmul_tiled_64_f16, Product, TILED_THREADS) { tiled_product<F16, 64, 4>(args); }
KERNEL(matmul_tiled_128_bf16, Product, TILED_THREADS) { tiled_product<BF16, 128, 3>(args); }
KERNEL(matmul_tiled_128_f16, Product, TILED_THREADS) { tiled_product<F16, 128, 3>(args); }
