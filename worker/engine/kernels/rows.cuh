// Operations on one token's row. A block is a row.
#pragma once
#include "numbers.cuh"

struct Embed {
  const u32* tokens;
  const void* table;
  float* out;
  int width;
  Precision precision;
};

KERNEL(embed, Embed, 512) {
  const u64 from = u64(args.tokens[blockIdx.x]) * args.width, to = u64(blockIdx.x) * args.width;
  for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
    args.out[to + i] = load(args.precision, args.table, from + i);
  }
}

struct Norm {
  const float4* x;
  const u32* selected_rows;  // Null for every row.
  const float4* scale;
  void* out;
  int width;
  float epsilon;
  Precision precision;
  int padding;
};

KERNEL(rms_norm, Norm, 1024) {
  const int quads = args.width / 4;
  const float4* x = args.x + u64(args.selected_rows ? args.selected_rows[blockIdx.x] : blockIdx.x) * quads;
  float squares = 0.0f;
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    const float4 v = x[i];
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  const float factor = rsqrtf(across_block(squares, Add()) / args.width + args.epsilon);
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    const float4 v = x[i], s = args.scale[i];
    const float4 y = {v.x * factor * s.x, v.y * factor * s.y, v.z * factor * s.z, v.w * factor * s.w};
    const u64 to = u64(blockIdx.x) * quads + i;
    if (args.precision == F32) {
      static_cast<float4*>(args.out)[to] = y;
    } else {
      static_cast<uint2*>(args.out)[to] = {narrow_pair(args.precision, y.x, y.y),
                                           narrow_pair(args.precision, y.z, y.w)};
    }
  }
}
