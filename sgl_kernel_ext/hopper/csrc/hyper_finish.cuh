// The second half of a mix: the sum of a row's bands, the activations and Sinkhorn.
#pragma once
#include "hyper_mix.cuh"

// Sinkhorn only ever scales rows and columns, so it is enough to track what each has been divided by.
// Turns `own`, which is row `row` of the starting `matrix`, into that row of the result.
__device__ __forceinline__ void sinkhorn(const float (&matrix)[COPIES][COPIES], int iterations, float eps, int row,
                                        float (&own)[COPIES]) {
  float row_divisors[COPIES], row_factors[COPIES], column_divisors[COPIES], column_factors[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) row_divisors[i] = row_factors[i] = column_divisors[i] = 1.0f;
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int j = 0; j < COPIES; ++j) {
      column_divisors[j] = __fmul_rn(column_divisors[j], eps);
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        column_divisors[j] = fmaf(matrix[i][j], row_factors[i], column_divisors[j]);
      column_factors[j] = reciprocal(column_divisors[j]);
    }
    if (--iterations <= 0) break;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      row_divisors[i] = __fmul_rn(row_divisors[i], eps);
#pragma unroll
      for (int j = 0; j < COPIES; ++j) row_divisors[i] = fmaf(matrix[i][j], column_factors[j], row_divisors[i]);
      row_factors[i] = reciprocal(row_divisors[i]);
    }
  }
  float factor = row_factors[0];
#pragma unroll
  for (int i = 1; i < COPIES; ++i) factor = row == i ? row_factors[i] : factor;
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] *= factor * column_factors[j];
}

// What turns a row's partial sums into its mix.
struct Mixing {
  const float *base, *scale;
  float4* mix;
  int iterations;
  float eps, norm_eps;

  template <typename Args>
  static Mixing of(const Args& a) {
    return {a.base.data, a.scale.data, a.next_mix.template as<float4>(), int(a.iterations), a.mix_eps, a.norm_eps};
  }
};

// Eight lanes share a row, four values each: read weights, write weights, the matrix's rows, the sums of squares.
struct MixFinisher {
  const Mixing& mixing;
  int quad = threadIdx.x % 8;
  float scale, own[COPIES];

  __device__ __forceinline__ explicit MixFinisher(const Mixing& mixing) : mixing(mixing) {
    scale = mixing.scale[min(quad, 2)];
#pragma unroll
    for (int j = 0; j < COPIES; ++j) own[j] = mixing.base[min(quad, 1 + COPIES) * COPIES + j];
  }

  // For a whole warp, whose four eights share the summing of the row's bands.
  __device__ __forceinline__ void finish(const Partial* partials, int64_t row) {
    constexpr int OWN_BANDS = BANDS / 4;
    const Partial* bands = partials + row * BANDS + threadIdx.x % 32 / 8 * OWN_BANDS;
    float raw[COPIES] = {};
#pragma unroll
    for (int band = 0; band < OWN_BANDS; ++band) {
      const float4 part = __ldcg(reinterpret_cast<const float4*>(bands + band) + min(quad, MIX / 4));
      raw[0] += part.x, raw[1] += part.y, raw[2] += part.z, raw[3] += part.w;
    }
#pragma unroll
    for (int distance = 8; distance < 32; distance *= 2) {
#pragma unroll
      for (float& value : raw) value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    activate(raw);
    if (threadIdx.x % 32 < MIX / 4) mixing.mix[row * (MIX / 4) + quad] = {own[0], own[1], own[2], own[3]};
  }

 private:
  __device__ __forceinline__ void activate(const float (&raw)[COPIES]) {
    const float squares = __shfl_sync(ALL_LANES, (raw[0] + raw[1]) + (raw[2] + raw[3]), MIX / 4, 8);
    const float factor = scale * rsqrtf(fmaf(squares, 1.0f / INPUTS, mixing.norm_eps)), eps = mixing.eps;
    float gates[COPIES], peak = -INFINITY, mass = 0.0f;
#pragma unroll
    for (int j = 0; j < COPIES; ++j) {
      own[j] = fmaf(raw[j], factor, own[j]);
      gates[j] = sigmoid(own[j]);
      peak = fmaxf(peak, own[j]);
    }
#pragma unroll
    for (float& value : own) mass += value = __expf(value - peak);
    float matrix[COPIES][COPIES];
#pragma unroll
    for (int j = 0; j < COPIES; ++j) {
      own[j] = fmaf(own[j], reciprocal(mass), eps);
#pragma unroll
      for (int i = 0; i < COPIES; ++i) matrix[i][j] = __shfl_sync(ALL_LANES, own[j], 2 + i, 8);
    }
    sinkhorn(matrix, mixing.iterations, eps, quad - 2, own);
#pragma unroll
    for (int j = 0; j < COPIES; ++j) own[j] = quad == 0 ? gates[j] + eps : quad == 1 ? 2.0f * gates[j] : own[j];
  }
};
