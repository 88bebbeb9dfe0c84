// The mix of streams that are in global memory. Shared memory holds BUFFERS steps of them, or none.
#include "hyper_mix.cuh"

#if BUFFERS == 0
// Few rows take one step, straight from global memory, with the weights ready before the streams are.
static_assert(STEPS == 1);
using Shared = Sums::ByWarp;

__device__ __forceinline__ void multiply(const Place& place, const uint4* streams, const float4* fn, int rows, Shared&,
                                         Sums& sums) {
  Weights weights[COLUMN_TILES];
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; ++tile) {
    const float4* source = fn + (8 * tile + place.first) * (INPUTS / 4) + 2 * place.octet;
    weights[tile] = Weights(source[0], source[1]);
  }
  pdl_wait();
  uint4 values[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    values[i] = streams[min(place.first + 8 * i, rows - 1) * (INPUTS / 8) + place.octet];
  }
  sums.add(values, weights);
}
#else
// Many rows are bound by reading the streams, so BUFFERS - 1 steps are always on their way into shared memory.
template <typename Chunk, int ROWS, int CHUNKS, int FLIP>
__device__ __forceinline__ void fetch_tile(Tile<Chunk, ROWS, CHUNKS, FLIP>& tile, const Chunk* source, int step,
                                           int rows) {
  constexpr int PASS = THREADS / CHUNKS, ROW_STRIDE = INPUTS / STEP * CHUNKS;
  static_assert(THREADS % (2 * CHUNKS) == 0 && ROWS % PASS == 0);
  const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
  Chunk* target = &tile.at(row, chunk);
  source += row * ROW_STRIDE + step * CHUNKS + chunk;
#pragma unroll
  for (int down = 0; down < ROWS; down += PASS) {
    if (down < rows - row) cp_async<sizeof(Chunk)>(target + down * CHUNKS, source + down * ROW_STRIDE);
  }
}

struct Stage {
  Tile<uint4, BLOCK_ROWS, STEP / 8, 4> values;
  WeightTile weights;
};
using Shared = Stage[BUFFERS];

__device__ __forceinline__ void multiply(const Place& place, const uint4* streams, const float4* fn, int rows,
                                         Shared& stages, Sums& sums) {
  const auto fetch = [&](int step) {
    if (step < STEPS) {
      fetch_tile(stages[step % BUFFERS].values, streams, step, rows);
      fetch_tile(stages[step % BUFFERS].weights, fn, step, OUTPUTS);
    }
    cp_async_commit();
  };
  pdl_wait();
#pragma unroll 1
  for (int step = 0; step < BUFFERS - 1; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    cp_async_wait<BUFFERS - 2>();
    __syncthreads();
    fetch(step + BUFFERS - 1);
    Stage& stage = stages[step % BUFFERS];
    add_step(sums, place, stage.weights, stage.values, place.octet);
  }
  __syncthreads();
}
#endif

__global__ void __launch_bounds__(THREADS, 1)
    partial_products(const uint4* streams, const float4* fn, float2* partials, int64_t all_rows) {
  static_assert(sizeof(Sums::ByWarp) <= sizeof(Shared));
  extern __shared__ __align__(128) uint8_t memory[];
  pdl_launch_dependents();
  const int64_t first_row = int64_t(blockIdx.y) * BLOCK_ROWS;
  const int rows = min(all_rows - first_row, int64_t(BLOCK_ROWS)), first_input = blockIdx.x * STEPS * STEP;
  const Place place;
  Sums sums;
  multiply(place, streams + (first_row * INPUTS + first_input) / 8, fn + first_input / 4, rows,
           *reinterpret_cast<Shared*>(memory), sums);
  sums.store(place, *reinterpret_cast<Sums::ByWarp*>(memory),
             partials + (first_row * SPLITS + blockIdx.x) * (PITCH / 2), rows);
}

// `partials` is scratch: float32 [rows, SPLITS, PITCH].
extern "C" int hyper_mix(const uint4* streams, const float4* fn, const float* base, const float* scale,
                         float2* partials, float4* mix, int64_t rows, int64_t iterations, float eps, float norm_eps,
                         cudaStream_t stream) {
  const LaunchConfig shape{dim3(SPLITS, (rows + BLOCK_ROWS - 1) / BLOCK_ROWS), THREADS, sizeof(Shared)};
  if (const int status = launch(partial_products, shape, stream, streams, fn, partials, rows)) return status;
  return launch_finish(partials, base, scale, mix, rows, iterations, eps, norm_eps, stream);
}
