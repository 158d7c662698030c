// A mock of libcublasLt.so: the calls that the engine makes, with the meaning that NVIDIA documents.
// Like the real one it takes memory from the driver and launches through it, so graphs record its work.
#include <cstdint>
#include <cstring>
#include <vector>

#include "hardware.cuh"

#define API extern "C" __attribute__((visibility("default"))) Status

extern "C" {
int cuMemAlloc_v2(char** start, size_t bytes);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuMemFree_v2(char* start);
int cuMemGetAddressRange_v2(char** start, size_t* bytes, const char* address);
int cuLaunchKernel(const emulator::Kernel*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void* stream, void** parameters, void**);
}

namespace {

enum Status : int { SUCCESS = 0, ALLOC_FAILED = 3, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type : int { R_32F = 0, R_16F = 2, R_16BF = 14 };

constexpr int COMPUTE_32F = 68;
constexpr size_t HANDLE_BYTES = 1 << 20, WORKSPACE_ALIGNMENT = 256;

// Before Ampere, whether the real one does depends on its version and on the GPU.
bool has_bf16() {
  constexpr int COMPUTE_CAPABILITY_MAJOR = 75;
  int capability;
  return cuDeviceGetAttribute(&capability, COMPUTE_CAPABILITY_MAJOR, 0) == 0 && capability >= 8;
}

// Column-major.
struct Layout {
  Type type;
  uint64_t rows, columns;
  int64_t leading;

  size_t item_bytes() const { return type == R_32F ? 4 : 2; }
  size_t bytes() const { return ((columns - 1) * leading + rows) * item_bytes(); }

  float get(const char* start, size_t row, size_t column) const {
    const size_t at = column * leading + row;
    if (type == R_32F) return reinterpret_cast<const float*>(start)[at];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(start)[at];
    return type == R_16F ? f16_to_float(bits) : bf16_to_float(bits);
  }

  void set(char* start, size_t row, size_t column, float value) const {
    const size_t at = column * leading + row;
    const uint32_t bits = __float_as_uint(value);
    if (type == R_32F) {
      reinterpret_cast<float*>(start)[at] = value;
    } else {
      reinterpret_cast<uint16_t*>(start)[at] = type == R_16F ? float_to_f16(value) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
  }
};

struct Operation {
  int32_t transposes[2];
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = 7;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

// It holds its caller to all that the preference promised.
struct Algorithm {
  Preference preference;
  uint64_t shape[4];
};

struct Heuristic {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};
static_assert(sizeof(Algorithm) == 64 && sizeof(Heuristic) == 96);

struct Product {
  Operation operation;
  Layout a, b, c, d;
  float alpha, beta;
  const char *a_start, *b_start, *c_start;
  char* d_start;

  uint64_t depth() const { return operation.transposes[0] ? a.rows : a.columns; }

  Status check() const {
    const auto [turn_a, turn_b] = operation.transposes;
    const bool fits = (turn_a ? a.columns : a.rows) == d.rows && (turn_b ? b.rows : b.columns) == d.columns &&
                      (turn_b ? b.columns : b.rows) == depth() && c.rows == d.rows && c.columns == d.columns;
    if (!fits) return INVALID_VALUE;
    if (a.type == R_16BF && !has_bf16()) return NOT_SUPPORTED;
    return a.type == b.type && c.type == d.type && (d.type == R_32F || d.type == a.type) ? SUCCESS : NOT_SUPPORTED;
  }

  // d = alpha * op(a) * op(b) + beta * c, and c is not read if beta is zero.
  void run() const {
    const size_t k = depth();
    std::vector<float> left(d.rows * k), sums(d.rows);
    for (size_t i = 0; i < k; i++) {
      for (size_t row = 0; row < d.rows; row++) {
        left[i * d.rows + row] = operation.transposes[0] ? a.get(a_start, i, row) : a.get(a_start, row, i);
      }
    }
    for (size_t column = 0; column < d.columns; column++) {
      sums.assign(d.rows, 0.0f);
      for (size_t i = 0; i < k; i++) {
        const float right = operation.transposes[1] ? b.get(b_start, column, i) : b.get(b_start, i, column);
        for (size_t row = 0; row < d.rows; row++) sums[row] += left[i * d.rows + row] * right;
      }
      for (size_t row = 0; row < d.rows; row++) {
        d.set(d_start, row, column, alpha * sums[row] + (beta == 0.0f ? 0.0f : beta * c.get(c_start, row, column)));
      }
    }
  }
};

// One thread of its one warp does all the work.
const emulator::Kernel PRODUCT_KERNEL = {"cublasLt", sizeof(Product), 32, [](const void* product) {
                                   static unsigned threads;
                                   if (threads++ % 32 == 0) static_cast<const Product*>(product)->run();
                                 }};

bool is_on_device(const char* address, size_t bytes, size_t alignment) {
  char* start;
  size_t size;
  return uintptr_t(address) % alignment == 0 && cuMemGetAddressRange_v2(&start, &size, address) == 0 && address + bytes <= start + size;
}

template <typename T>
Status set(T& field, const void* value, size_t bytes) {
  return bytes == sizeof field ? std::memcpy(&field, value, bytes), SUCCESS : INVALID_VALUE;
}

}  // namespace

API cublasLtCreate(char** handle) { return cuMemAlloc_v2(handle, HANDLE_BYTES) ? ALLOC_FAILED : SUCCESS; }
API cublasLtDestroy(char* handle) { return cuMemFree_v2(handle) ? INVALID_VALUE : SUCCESS; }

API cublasLtMatmulDescCreate(Operation** operation, int compute_type, Type scale_type) {
  if (compute_type != COMPUTE_32F || scale_type != R_32F) return NOT_SUPPORTED;
  return *operation = new Operation{}, SUCCESS;
}

API cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
  constexpr int TRANSA = 3, TRANSB = 4;
  if (attribute != TRANSA && attribute != TRANSB) return NOT_SUPPORTED;
  return set(operation->transposes[attribute - TRANSA], value, bytes);
}

API cublasLtMatrixLayoutCreate(Layout** layout, Type type, uint64_t rows, uint64_t columns, int64_t leading) {
  if (type != R_32F && type != R_16F && type != R_16BF) return NOT_SUPPORTED;
  if (rows == 0 || columns == 0 || leading < int64_t(rows)) return INVALID_VALUE;
  return *layout = new Layout{type, rows, columns, leading}, SUCCESS;
}

API cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }

API cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
  constexpr int MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A_BYTES = 5, MIN_ALIGNMENT_D_BYTES = 8;
  if (attribute == MAX_WORKSPACE_BYTES) return set(preference->workspace_bytes, value, bytes);
  if (attribute == REDUCTION_SCHEME_MASK) return set(preference->reduction_schemes, value, bytes);
  if (attribute < MIN_ALIGNMENT_A_BYTES || attribute > MIN_ALIGNMENT_D_BYTES) return NOT_SUPPORTED;
  return set(preference->alignments[attribute - MIN_ALIGNMENT_A_BYTES], value, bytes);
}

API cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, SUCCESS; }
API cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
API cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, SUCCESS; }

API cublasLtMatmulAlgoGetHeuristic(char* handle, const Operation* operation, const Layout* a, const Layout* b, const Layout* c,
                                   const Layout* d, const Preference* preference, int wanted, Heuristic* results, int* found) {
  if (!is_on_device(handle, HANDLE_BYTES, 1) || wanted < 1) return INVALID_VALUE;
  const Product product = {*operation, *a, *b, *c, *d};
  if (const Status refusal = product.check()) return refusal;
  const Algorithm algorithm = {*preference, {d->rows, d->columns, product.depth(), uint64_t(d->leading)}};
  results[0] = {algorithm, preference->workspace_bytes, SUCCESS, 1.0f};
  return *found = 1, SUCCESS;
}

API cublasLtMatmul(char* handle, const Operation* operation, const float* alpha, const char* a_start, const Layout* a,
                   const char* b_start, const Layout* b, const float* beta, const char* c_start, const Layout* c, char* d_start,
                   const Layout* d, const Algorithm* algorithm, char* workspace, size_t workspace_bytes, void* stream) {
  Product product = {*operation, *a, *b, *c, *d, *alpha, *beta, a_start, b_start, c_start, d_start};
  if (const Status refusal = product.check()) return refusal;
  const Preference& promised = algorithm->preference;
  const uint64_t shape[4] = {d->rows, d->columns, product.depth(), uint64_t(d->leading)};
  const bool is_valid = is_on_device(handle, HANDLE_BYTES, 1) && std::memcmp(shape, algorithm->shape, sizeof shape) == 0 &&
                        is_on_device(a_start, a->bytes(), promised.alignments[0]) &&
                        is_on_device(b_start, b->bytes(), promised.alignments[1]) &&
                        is_on_device(c_start, c->bytes(), promised.alignments[2]) &&
                        is_on_device(d_start, d->bytes(), promised.alignments[3]) &&
                        workspace_bytes >= promised.workspace_bytes && is_on_device(workspace, workspace_bytes, WORKSPACE_ALIGNMENT);
  if (!is_valid) return INVALID_VALUE;
  void* parameters[] = {&product};
  return cuLaunchKernel(&PRODUCT_KERNEL, 1, 1, 1, 32, 1, 1, 0, stream, parameters, nullptr) ? EXECUTION_FAILED : SUCCESS;
}
