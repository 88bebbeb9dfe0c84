// The two halves of a mix of four streams of WIDTH values: a split-K GEMM, then the splits' sum and Sinkhorn.
//
// A step of a split is one slice of each stream, which STEP_WARPS warps would multiply 32 inputs at a time. Each such
// share is summed over the steps, then the shares in turn, then the splits as in hyper.cuh. Within an MMA the order of
// the inputs is free, so each lane takes eight adjacent ones.
#pragma once
#include "hyper.cuh"
#include "mma.cuh"

constexpr int INPUTS = COPIES * WIDTH;
constexpr int OUTPUTS = MIX;
constexpr int PITCH = 32;  // of a row's partial sums: the outputs, then four sums of squares
constexpr int PARTS = 3;   // bfloat16 values that add up to a float32 exactly
constexpr int COLUMN_TILES = OUTPUTS / 8;

constexpr int STEP_WARPS = COPIES * SLICE / 4;

// A lane has the inputs 8 * octet and on, of every eighth row and every eighth output from `first` on.
struct Fragment {
  int warp = threadIdx.x / 32, member = threadIdx.x % 4, first = threadIdx.x % 32 / 4, octet = 4 * warp + member;
};

struct Weights {
  uint32_t pairs[PARTS][4];

  Weights() = default;
  __device__ __forceinline__ Weights(float4 first, float4 second) {
    float2 rest[4] = {{first.x, first.y}, {first.z, first.w}, {second.x, second.y}, {second.z, second.w}};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = __float_as_uint(rest[i].x), high = __float_as_uint(rest[i].y);
        pairs[part][i] = __byte_perm(low, high, 0x7632);
        rest[i].x -= unpack_bf16(low).y;
        rest[i].y -= unpack_bf16(high).y;
      }
    }
  }
};

// Of TILES tiles of 16 rows.
template <int TILES>
struct Sums {
  static constexpr int PAIRS = OUTPUTS / 2 + 2;
  template <int WARPS>
  using ByWarp = float2[WARPS][16 * TILES][PAIRS];

  float products[TILES][COLUMN_TILES][4] = {};
  float squares[2 * TILES] = {};

  __device__ __forceinline__ void add(const uint4 (&values)[2 * TILES], const Weights (&weights)[COLUMN_TILES]) {
#pragma unroll
    for (int rows = 0; rows < TILES; ++rows) {
      const uint4 upper = values[2 * rows], lower = values[2 * rows + 1];
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        float sums[4] = {};  // tensor cores truncate their sums, so those are kept short
#pragma unroll
        for (int part = PARTS - 1; part >= 0; --part) {
          const uint32_t* pairs = weights[tile].pairs[part];
          mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, pairs[0], pairs[1]);
          mma_bf16(sums, {upper.z, lower.z, upper.w, lower.w}, pairs[2], pairs[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) products[rows][tile][i] += sums[i];
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * TILES; ++row) {
      const uint32_t pairs[] = {values[row].x, values[row].y, values[row].z, values[row].w};
      float sum = 0.0f;
#pragma unroll
      for (const uint32_t pair : pairs) {
        const float2 x = unpack_bf16(pair);
        sum = fmaf(x.x, x.x, fmaf(x.y, x.y, sum));
      }
      squares[row] += sum;
    }
  }

  // Adds up the block's warps, and stores the first `rows` rows, which have PARTIALS partial sums each.
  template <int PARTIALS, int WARPS>
  __device__ __forceinline__ void store(const Fragment& fragment, ByWarp<WARPS>& by_warp, float2* partials,
                                        int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float2* row = by_warp[fragment.warp][fragment.first + 8 * i];
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        const float* pair = products[i / 2][tile] + i % 2 * 2;
        row[4 * tile + fragment.member] = {pair[0], pair[1]};
      }
      reinterpret_cast<float*>(row)[OUTPUTS + fragment.member] = squares[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x % (32 * WARPS) / (PITCH / 2); row < rows; row += 32 * WARPS / (PITCH / 2)) {
      const int pair = threadIdx.x % (PITCH / 2);
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        const float2 part = by_warp[warp][row][min(pair, PAIRS - 1)];
        total = {total.x + part.x, total.y + part.y};
      }
      partials[row * (PARTIALS * PITCH / 2) + pair] = total;
    }
  }
};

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

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The sum of COUNT splits, each of SHARES partial sums.
template <int COUNT, int SHARES>
__device__ __forceinline__ float4 sum_splits(const float4* parts) {
  if constexpr (COUNT > 1) {
    return sum_splits<COUNT / 2, SHARES>(parts) + sum_splits<COUNT / 2, SHARES>(parts + COUNT / 2 * SHARES);
  } else {
    float4 total = parts[0];
#pragma unroll
    for (int share = 1; share < SHARES; ++share) total = total + parts[share];
    return total;
  }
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

  // For a whole warp. The partial sums are [rows, SPLITS * SHARES, PITCH], and GROUPS eights share their summing.
  template <int SHARES, int GROUPS>
  __device__ __forceinline__ void finish(const float4* partials, int64_t row, int64_t rows) {
    constexpr int OWN_PARTS = SPLITS / GROUPS * SHARES;
    const int group = threadIdx.x / 8 % GROUPS;
    float4 parts[OWN_PARTS];
#pragma unroll
    for (int i = 0; i < OWN_PARTS; ++i)
      parts[i] = __ldcg(partials + ((min(row, rows - 1) * GROUPS + group) * OWN_PARTS + i) * (PITCH / 4) + quad);
    const float4 sum = sum_splits<SPLITS / GROUPS, SHARES>(parts);
    float raw[COPIES] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int distance = 8; distance < 8 * GROUPS; distance *= 2) {
#pragma unroll
      for (float& value : raw) value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    activate(raw);
    if (row < rows && group == 0 && quad < OUTPUTS / 4)
      mixing.mix[row * (OUTPUTS / 4) + quad] = {own[0], own[1], own[2], own[3]};
  }

 private:
  __device__ __forceinline__ void activate(const float (&raw)[COPIES]) {
    const float squares = __shfl_sync(ALL_LANES, (raw[0] + raw[1]) + (raw[2] + raw[3]), OUTPUTS / 4, 8);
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
