// What every matrix product shares: out = x * transpose(w), finished in one of three ways.
#pragma once
#include "numbers.cuh"

enum Finish : int { STORE, ADD, GATE };

struct Product {
  const void* x;  // [rows][inputs], in the weights' precision.
  const void* w;  // [outputs][inputs]. For GATE, the gate's rows and then the up projection's.
  void* out;      // f32 [rows][outputs]. For GATE, [rows][outputs / 2] in the weights' precision.
  int rows;
  int inputs;
  int outputs;
  Finish finish;

  // Outputs are numbered so that a gate and its up projection are neighbours. Tiles that hang
  // over the edge read the last row again, and their results are dropped.
  DEVICE u64 weight_offset(int output) const {
    output = min(output, outputs - 1);
    return u64(finish == GATE ? output / 2 + output % 2 * (outputs / 2) : output) * inputs;
  }

  DEVICE u64 input_offset(int row) const { return u64(min(row, rows - 1)) * inputs; }

  // Writes the sums for an even output and the next.
  template <Precision P>
  DEVICE void write(int row, int output, float even, float odd) const {
    if (row >= rows || output >= outputs) return;
    const u64 at = u64(row) * outputs + output;
    float* to = static_cast<float*>(out) + at;
    if (finish == GATE) {
      store(P, out, at / 2, __fdividef(even * odd, 1.0f + __expf(fminf(-even, 80.0f))));
    } else if (finish == ADD) {
      // Each element has one writer. An atomic is used because the thread need not wait for it.
      atomicAdd(to, even);
      if (output + 1 < outputs) atomicAdd(to + 1, odd);
    } else {
      to[0] = even;
      if (output + 1 < outputs) to[1] = odd;
    }
  }
};
