// A sublayer's write to four streams of WIDTH values and the next one's read of them, eight columns at a time.
//
// Every kernel gives a row the same bits. Multiplications and additions are fused by hand, so that the compiler cannot
// choose differently in two of them.
#pragma once
#include <cuda_bf16.h>

#include "launch.cuh"
#include "pipeline.cuh"
#include "warp.cuh"

constexpr int COPIES = 4;
constexpr int MIX = (2 + COPIES) * COPIES;
constexpr int VECTORS = WIDTH / 8;
constexpr int SLICE = 8;  // vectors
static_assert(WIDTH % 1024 == 0);

// Over eight neighbouring lanes, as a binary tree.
__device__ __forceinline__ float sum_of_eight(float value) {
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

struct alignas(16) Vector {
  __nv_bfloat162 pairs[4];

  static __device__ __forceinline__ Vector nearest(const float (&values)[8]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.pairs[i] = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
    return vector;
  }
  static __device__ __forceinline__ Vector load(const uint4* source) {
    const uint4 bits = *source;
    return reinterpret_cast<const Vector&>(bits);
  }
  __device__ __forceinline__ void store(uint4* target) const { *target = *reinterpret_cast<const uint4*>(this); }
  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t pair = reinterpret_cast<const uint32_t&>(pairs[i / 2]);
    return __uint_as_float(i % 2 ? pair & 0xFFFF0000u : pair << 16);
  }
  __device__ __forceinline__ float squared() const {
    float sum = 0.0f;
#pragma unroll
    for (int k = 0; k < 8; ++k) sum = fmaf((*this)[k], (*this)[k], sum);
    return sum;
  }
};

__device__ __forceinline__ void add_weighted(float (&sums)[8], float weight, Vector vector) {
#pragma unroll
  for (int k = 0; k < 8; ++k) sums[k] = fmaf(weight, vector[k], sums[k]);
}

// Calls put(j, new stream j) for each stream. share(i) is value i of the mix.
template <typename Share, typename Put>
__device__ __forceinline__ void write_streams(const Vector (&old)[COPIES], Vector result, Share share, Put put) {
#pragma unroll
  for (int j = 0; j < COPIES; ++j) {
    float sums[8];
    const float write = share(COPIES + j);
#pragma unroll
    for (int k = 0; k < 8; ++k) sums[k] = __fmul_rn(write, result[k]);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) add_weighted(sums, share((2 + i) * COPIES + j), old[i]);
    put(j, Vector::nearest(sums));
  }
}

// The same, and returns what that mix reads from the new streams.
template <typename Share, typename Put>
__device__ __forceinline__ Vector write_and_read(const Vector (&old)[COPIES], Vector result, Share share, Put put) {
  float values[8] = {};
  write_streams(old, result, share, [&](int j, Vector stream) {
    put(j, stream);
    add_weighted(values, share(j), stream);
  });
  return Vector::nearest(values);
}

__device__ __forceinline__ float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float sigmoid(float x) { return reciprocal(1.0f + __expf(-x)); }

// Of the slice that eight neighbouring lanes hold.
__device__ __forceinline__ float sum_of_squares(Vector vector) { return sum_of_eight(vector.squared()); }

__device__ __forceinline__ Vector normalized(Vector vector, Vector weight, float inverse_rms) {
  float values[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) values[k] = weight[k] * (vector[k] * inverse_rms);
  return Vector::nearest(values);
}

// From a row's sums of squares, slice by slice. For a whole warp.
__device__ __forceinline__ float inverse_rms(const float (&slices)[VECTORS / SLICE], float eps) {
  float total = 0.0f;
#pragma unroll
  for (int first = 0; first < VECTORS / SLICE; first += 8) total += slices[first + threadIdx.x % 8];
  return rsqrtf(fmaf(sum_of_eight(total), 1.0f / WIDTH, eps));
}
