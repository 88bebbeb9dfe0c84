// The two halves of a mix of four streams of WIDTH values: partial products, then their sum and Sinkhorn.
//
// A sum does not care for the order of its inputs, so each lane of a tensor-core product takes eight adjacent ones.
#pragma once
#include "hyper.cuh"
#include "mma.cuh"

constexpr int INPUTS = COPIES * WIDTH;
constexpr int OUTPUTS = MIX;
constexpr int PITCH = 32;  // of a row's partial sums: the outputs, then the sum of squares
constexpr int PARTS = 3;   // bfloat16 values that add up to a float32 exactly
constexpr int COLUMN_TILES = OUTPUTS / 8;

// Macros: a block takes TILES tiles of 16 rows, and 1 / SPLITS of their inputs in steps.
// In a step, each of its WARPS warps multiplies 32 inputs.
constexpr int BLOCK_ROWS = 16 * TILES;
constexpr int THREADS = 32 * WARPS;
constexpr int STEP = 32 * WARPS;
constexpr int STEPS = INPUTS / (SPLITS * STEP);
static_assert(STEPS * SPLITS * STEP == INPUTS);

// A lane has the inputs 8 * octet and on, of every eighth row and every eighth output from `first` on.
struct Place {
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

struct Sums {
  using ByWarp = float2[WARPS][BLOCK_ROWS][OUTPUTS / 2 + 1];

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
#pragma unroll
      for (const uint32_t pair : pairs) {
        const float2 x = unpack_bf16(pair);
        squares[row] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[row]));
      }
    }
  }

  // Adds up the block's warps, and stores the first `rows` rows.
  __device__ __forceinline__ void store(const Place& place, ByWarp& by_warp, float2* partials, int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float2* row = by_warp[place.warp][place.first + 8 * i];
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        const float* pair = products[i / 2][tile] + i % 2 * 2;
        row[4 * tile + place.member] = {pair[0], pair[1]};
      }
      float total = squares[i] + __shfl_xor_sync(ALL_LANES, squares[i], 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
      if (place.member == 0) row[OUTPUTS / 2] = {total, 0.0f};
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x / (PITCH / 2); row < rows; row += THREADS / (PITCH / 2)) {
      const int pair = threadIdx.x % (PITCH / 2);
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        const float2 part = by_warp[warp][row][min(pair, OUTPUTS / 2)];
        total = {total.x + part.x, total.y + part.y};
      }
      partials[row * (SPLITS * PITCH / 2) + pair] = total;
    }
  }
};

// A step's operands in shared memory. Neighbouring rows are read together, and FLIP sends them to different banks.
template <typename Chunk, int ROWS, int CHUNKS, int FLIP>
struct Tile {
  Chunk chunks[ROWS][CHUNKS];

  __device__ __forceinline__ Chunk& at(int row, int chunk) { return chunks[row][chunk ^ (row % 2 * FLIP)]; }
};

using WeightTile = Tile<float4, OUTPUTS, STEP / 4, 1>;

// Adds a step, in which this lane's inputs are the chunk `chunk` of `tile`.
template <typename ValueTile>
__device__ __forceinline__ void add_step(Sums& sums, const Place& place, WeightTile& fn, ValueTile& tile, int chunk) {
  Weights weights[COLUMN_TILES];
#pragma unroll
  for (int i = 0; i < COLUMN_TILES; ++i) {
    const int output = 8 * i + place.first;
    weights[i] = Weights(fn.at(output, 2 * place.octet), fn.at(output, 2 * place.octet + 1));
  }
  uint4 values[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) values[i] = tile.at(place.first + 8 * i, chunk);
  sums.add(values, weights);
}

__device__ __forceinline__ float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Sinkhorn only ever scales rows and columns, so it is enough to track what each has been divided by.
// Turns `own`, which is row `row` of the starting `matrix`, into that row of the result.
__device__ __forceinline__ void balance(const float (&matrix)[COPIES][COPIES], int iterations, float eps, int row,
                                        float (&own)[COPIES]) {
  float row_divisors[COPIES], row_factors[COPIES], column_divisors[COPIES], column_factors[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) row_divisors[i] = row_factors[i] = column_divisors[i] = 1.0f;
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int j = 0; j < COPIES; ++j) {
      column_divisors[j] *= eps;
#pragma unroll
      for (int i = 0; i < COPIES; ++i) column_divisors[j] += matrix[i][j] * row_factors[i];
      column_factors[j] = reciprocal(column_divisors[j]);
    }
    if (--iterations <= 0) break;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      row_divisors[i] *= eps;
#pragma unroll
      for (int j = 0; j < COPIES; ++j) row_divisors[i] += matrix[i][j] * column_factors[j];
      row_factors[i] = reciprocal(row_divisors[i]);
    }
  }
  float factor = row_factors[0];
#pragma unroll
  for (int i = 1; i < COPIES; ++i) factor = row == i ? row_factors[i] : factor;
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] *= factor * column_factors[j];
}

// Eight lanes share a row, four values each: read weights, write weights, the matrix's rows, the sum of squares.
// With many splits, GROUPS such eights share the summing.
constexpr int GROUPS = SPLITS > 16 ? 4 : 1;
constexpr int FINISH_THREADS = 128 / GROUPS;
constexpr int FINISH_ROWS = FINISH_THREADS / (8 * GROUPS);
static_assert(SPLITS % GROUPS == 0);

__global__ void __launch_bounds__(FINISH_THREADS, 1)
    finish(const float4* partials, const float* base, const float* scale, float4* mix, int64_t rows, int iterations,
           float eps, float norm_eps) {
  const int quad = threadIdx.x % 8, group = threadIdx.x / 8 % GROUPS;
  const int64_t row = int64_t(blockIdx.x) * FINISH_ROWS + threadIdx.x / (8 * GROUPS);
  pdl_launch_dependents();
  const float own_scale = scale[min(quad, 2)];
  float own[COPIES];
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] = base[min(quad, 1 + COPIES) * COPIES + j];
  pdl_wait();

  float4 parts[SPLITS / GROUPS];
#pragma unroll
  for (int i = 0; i < SPLITS / GROUPS; ++i) {
    parts[i] = partials[(min(row, rows - 1) * SPLITS + i * GROUPS + group) * (PITCH / 4) + quad];
  }
  float raw[COPIES] = {};
#pragma unroll
  for (const float4 part : parts) raw[0] += part.x, raw[1] += part.y, raw[2] += part.z, raw[3] += part.w;
#pragma unroll
  for (int distance = 8; distance < 8 * GROUPS; distance *= 2) {
#pragma unroll
    for (float& value : raw) value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  const float factor = own_scale * rsqrtf(__shfl_sync(ALL_LANES, raw[0], OUTPUTS / 4, 8) * (1.0f / INPUTS) + norm_eps);
  float gates[COPIES], peak = -INFINITY, mass = 0.0f;
#pragma unroll
  for (int j = 0; j < COPIES; ++j) {
    own[j] += raw[j] * factor;
    gates[j] = reciprocal(1.0f + __expf(-own[j]));
    peak = fmaxf(peak, own[j]);
  }
#pragma unroll
  for (float& value : own) mass += value = __expf(value - peak);
  float matrix[COPIES][COPIES];
#pragma unroll
  for (int j = 0; j < COPIES; ++j) {
    own[j] = own[j] * reciprocal(mass) + eps;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) matrix[i][j] = __shfl_sync(ALL_LANES, own[j], 2 + i, 8);
  }
  balance(matrix, iterations, eps, quad - 2, own);
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] = quad == 0 ? gates[j] + eps : quad == 1 ? 2.0f * gates[j] : own[j];
  if (row < rows && group == 0 && quad < OUTPUTS / 4) {
    mix[row * (OUTPUTS / 4) + quad] = {own[0], own[1], own[2], own[3]};
  }
}

// `partials` is float32 [rows, SPLITS, PITCH].
inline int launch_finish(const float2* partials, const float* base, const float* scale, float4* mix, int64_t rows,
                         int iterations, float eps, float norm_eps, cudaStream_t stream) {
  return launch(finish, {dim3((rows + FINISH_ROWS - 1) / FINISH_ROWS), FINISH_THREADS}, stream,
                reinterpret_cast<const float4*>(partials), base, scale, mix, rows, iterations, eps, norm_eps);
}
