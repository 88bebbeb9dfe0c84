// The mix of four streams of WIDTH values, in two launches: partial products, then their sum and Sinkhorn.
//
// The product is bound by reading the streams, which go from global memory straight into tensor-core fragments.
// A sum does not care for the order of its inputs, so each lane takes eight adjacent ones: one 16-byte load.
#include <cuda_bf16.h>

#include "launch.cuh"

constexpr int COPIES = 4;
constexpr int INPUTS = COPIES * WIDTH;
constexpr int OUTPUTS = (2 + COPIES) * COPIES;
constexpr int PITCH = 32;  // of a row's partial sums: the outputs, then the sum of squares
constexpr int STEP = 32;   // the inputs that a warp takes at a time
constexpr int PARTS = 3;   // bfloat16 values that add up to a float32 exactly
constexpr int COLUMN_TILES = OUTPUTS / 8;

// A block is ROW_WARPS x DEPTH_WARPS warps, each with TILES tiles of 16 rows, and takes 1 / SPLITS of the inputs.
constexpr int WARP_ROWS = 16 * TILES;
constexpr int BLOCK_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int THREADS = 32 * ROW_WARPS * DEPTH_WARPS;
constexpr int STRIDE = DEPTH_WARPS * STEP;
constexpr int STEPS = INPUTS / (SPLITS * STRIDE);
static_assert(STEPS * SPLITS * STRIDE == INPUTS);

__device__ __forceinline__ float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_half(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000u); }

struct Weights {
  uint32_t pairs[COLUMN_TILES][PARTS][4];

  __device__ __forceinline__ void load(const float* fn) {
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const float4* source = reinterpret_cast<const float4*>(fn + tile * 8 * INPUTS);
      const float4 first = __ldg(source), second = __ldg(source + 1);
      float2 rest[4] = {{first.x, first.y}, {first.z, first.w}, {second.x, second.y}, {second.z, second.w}};
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t pair = __byte_perm(__float_as_uint(rest[i].x), __float_as_uint(rest[i].y), 0x7632);
          pairs[tile][part][i] = pair;
          rest[i].x -= high_half(__float_as_uint(rest[i].x));
          rest[i].y -= high_half(__float_as_uint(rest[i].y));
        }
      }
    }
  }
};

struct Values {
  uint32_t pairs[2 * TILES][4];  // of every eighth row

  __device__ __forceinline__ void load(const __nv_bfloat16* const (&rows)[2 * TILES], int offset) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
#if HINT == 256
      asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
                   : "=r"(pairs[i][0]), "=r"(pairs[i][1]), "=r"(pairs[i][2]), "=r"(pairs[i][3])
                   : "l"(rows[i] + offset));
    }
  }
};

__device__ __forceinline__ void multiply(float (&sums)[4], const uint32_t* upper, const uint32_t* lower,
                                         const uint32_t* weights) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(weights[0]), "r"(weights[1]));
}

struct Sums {
  float products[TILES][COLUMN_TILES][4] = {};
  float squares[2 * TILES] = {};

  __device__ __forceinline__ void add(const Values& values, const Weights& weights) {
#pragma unroll
    for (int rows = 0; rows < TILES; ++rows) {
      const uint32_t *upper = values.pairs[2 * rows], *lower = values.pairs[2 * rows + 1];
#pragma unroll
      for (int tile = 0; tile < COLUMN_TILES; ++tile) {
        float sums[4] = {};  // tensor cores truncate their sums, so those are kept short
#pragma unroll
        for (int part = PARTS - 1; part >= 0; --part) {
          multiply(sums, upper, lower, weights.pairs[tile][part]);
          multiply(sums, upper + 2, lower + 2, weights.pairs[tile][part] + 2);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) products[rows][tile][i] += sums[i];
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * TILES; ++row) {
#pragma unroll
      for (const uint32_t pair : values.pairs[row]) {
        squares[row] = fmaf(low_half(pair), low_half(pair), fmaf(high_half(pair), high_half(pair), squares[row]));
      }
    }
  }
};

__global__ void __launch_bounds__(THREADS, 512 / THREADS)
    partial_products(const __nv_bfloat16* streams, const float* fn, float* partials, int64_t rows) {
  __shared__ float2 by_warp[DEPTH_WARPS][BLOCK_ROWS][OUTPUTS / 2 + 1];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int depth = warp % DEPTH_WARPS, own_row = warp / DEPTH_WARPS * WARP_ROWS + group;
  const int input = blockIdx.x * STEPS * STRIDE + depth * STEP + member * 8;
  const int64_t first_row = int64_t(blockIdx.y) * BLOCK_ROWS;
  const __nv_bfloat16* sources[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) sources[i] = streams + min(first_row + own_row + 8 * i, rows - 1) * INPUTS + input;
  fn += group * INPUTS + input;

  release_successor();
  Weights weights;
  weights.load(fn);
  await_predecessors();
  Values next;
  next.load(sources, 0);
  Sums sums;
#pragma unroll 1
  for (int step = 1; step < STEPS; ++step) {
    const Values values = next;
    next.load(sources, step * STRIDE);
    sums.add(values, weights);
    weights.load(fn + step * STRIDE);
  }
  sums.add(next, weights);

#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    float2* row = by_warp[depth][own_row + 8 * i];
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const float* products = sums.products[i / 2][tile] + i % 2 * 2;
      row[4 * tile + member] = {products[0], products[1]};
    }
    float squares = sums.squares[i] + __shfl_xor_sync(~0u, sums.squares[i], 1);
    squares += __shfl_xor_sync(~0u, squares, 2);
    if (member == 0) row[OUTPUTS / 2] = {squares, 0.0f};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < BLOCK_ROWS * PITCH / 2; i += THREADS) {
    const int row = i / (PITCH / 2), pair = i % (PITCH / 2);
    if (first_row + row >= rows) break;
    float2 total = {};
#pragma unroll
    for (int from = 0; from < DEPTH_WARPS; ++from) {
      const float2 part = by_warp[from][row][min(pair, OUTPUTS / 2)];
      total = {total.x + part.x, total.y + part.y};
    }
    reinterpret_cast<float2*>(partials + ((first_row + row) * SPLITS + blockIdx.x) * PITCH)[pair] = total;
  }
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
constexpr int FINISH_THREADS = 128;
constexpr int FINISH_ROWS = FINISH_THREADS / (8 * GROUPS);
static_assert(SPLITS % GROUPS == 0);

__global__ void __launch_bounds__(FINISH_THREADS)
    finish(const float4* partials, const float* base, const float* scale, float4* mix, int64_t rows, int iterations,
           float eps, float norm_eps) {
  const int quad = threadIdx.x % 8, group = threadIdx.x / 8 % GROUPS;
  const int64_t row = int64_t(blockIdx.x) * FINISH_ROWS + threadIdx.x / (8 * GROUPS);
  release_successor();
  const float own_scale = __ldg(scale + min(quad, 2));
  float own[COPIES];
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] = __ldg(base + min(quad, 1 + COPIES) * COPIES + j);
  await_predecessors();
  if (!__any_sync(~0u, row < rows)) return;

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
    for (float& value : raw) value += __shfl_xor_sync(~0u, value, distance);
  }
  const float factor = own_scale * rsqrtf(__shfl_sync(~0u, raw[0], OUTPUTS / 4, 8) * (1.0f / INPUTS) + norm_eps);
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
    for (int i = 0; i < COPIES; ++i) matrix[i][j] = __shfl_sync(~0u, own[j], 2 + i, 8);
  }
  balance(matrix, iterations, eps, quad - 2, own);
#pragma unroll
  for (int j = 0; j < COPIES; ++j) own[j] = quad == 0 ? gates[j] + eps : quad == 1 ? 2.0f * gates[j] : own[j];
  if (row < rows && group == 0 && quad < OUTPUTS / 4) mix[row * (OUTPUTS / 4) + quad] = {own[0], own[1], own[2], own[3]};
}

// `partials` is scratch: float32 [rows, SPLITS, PITCH].
extern "C" int hyper_mix(const __nv_bfloat16* streams, const float* fn, const float* base, const float* scale,
                         float* partials, float4* mix, int64_t rows, int64_t iterations, float eps, float norm_eps,
                         cudaStream_t stream) {
  const dim3 grid(SPLITS, (rows + BLOCK_ROWS - 1) / BLOCK_ROWS);
  if (const int status = launch(partial_products, {grid, THREADS}, stream, streams, fn, partials, rows)) return status;
  return launch(finish, {dim3((rows + FINISH_ROWS - 1) / FINISH_ROWS), FINISH_THREADS}, stream,
                reinterpret_cast<const float4*>(partials), base, scale, mix, rows, iterations, eps, norm_eps);
}
