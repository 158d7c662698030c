// The tensor cores' 16x16 by 16x8 product.
//
// Lane 4g + t holds inputs {2t, 2t+1, 2t+8, 2t+9} of A's rows g and g+8 and of B's column g. It
// gets C's columns 2t and 2t+1: for row g in x and y, and for row g+8 in z and w.
#pragma once
#include "numbers.cuh"

template <Precision P>
DEVICE void mma(float4& c, uint4 a, u32 b0, u32 b1) {
  if (P == BF16) {
    mma_bf16(c, a, b0, b1);
  } else {
    mma_f16(c, a, b0, b1);
  }
}

// A sum may take its inputs in any order, if A and B agree. So here lane 4g + t gives inputs 8t to
// 8t+7 of 32, which is one plain 16-byte load for each operand, with no shared memory between.
template <Precision P>
DEVICE void mma_32_inputs(float4& c, uint4 row_g, uint4 row_g8, uint4 column_g) {
  mma<P>(c, {row_g.x, row_g8.x, row_g.y, row_g8.y}, column_g.x, column_g.y);
  mma<P>(c, {row_g.z, row_g8.z, row_g.w, row_g8.w}, column_g.z, column_g.w);
}
