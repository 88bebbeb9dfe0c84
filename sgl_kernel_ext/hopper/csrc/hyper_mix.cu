// The mix of streams that are in global memory, in the order of summation that hyper_mix.cuh defines.
//
// A block takes the same 32 inputs of every step of one split, a warp for each step, and keeps their weights in
// registers while tiles of 16 rows pass by. The grid is (PARTIALS, any number up to that of the tiles).
#include "hyper_mix.cuh"

constexpr int THREADS = 32 * STEPS;
constexpr int PARTIALS = SPLITS * STEP_WARPS;

__global__ void __launch_bounds__(THREADS, STEPS <= 10 ? 2 : 1)
    partial_gemm(const uint4* streams, const float4* fn, float2* partials, int64_t rows) {
  __shared__ Sums<1>::ByWarp<STEPS> by_warp;
  pdl_launch_dependents();
  const Fragment fragment;
  const int split = blockIdx.x / STEP_WARPS, in_step = blockIdx.x % STEP_WARPS * 4 + fragment.member;
  const int vector = in_step / SLICE * VECTORS + first_vector(fragment.warp, split) + in_step % SLICE;
  Weights weights[COLUMN_TILES];
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; ++tile) {
    const float4* source = fn + (8 * tile + fragment.first) * (INPUTS / 4) + 2 * vector;
    weights[tile] = Weights(source[0], source[1]);
  }
  pdl_wait();
  uint4 values[2];
  const auto load = [&](int64_t first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      values[i] = __ldcg(streams + min(first_row + fragment.first + 8 * i, rows - 1) * (INPUTS / 8) + vector);
  };
  load(blockIdx.y * 16);
#pragma unroll 1
  for (int64_t first_row = blockIdx.y * 16; first_row < rows; first_row += gridDim.y * 16) {
    Sums<1> sums;
    sums.add(values, weights);
    if (first_row + gridDim.y * 16 < rows) load(first_row + gridDim.y * 16);
    sums.store<PARTIALS>(fragment, by_warp, partials + (first_row * PARTIALS + blockIdx.x) * (PITCH / 2),
                         min(rows - first_row, int64_t(16)));
    __syncthreads();
  }
}

// A warp takes a row.
__global__ void __launch_bounds__(32, 1) finish(const float4* partials, const __grid_constant__ Mixing mixing) {
  pdl_launch_dependents();
  MixFinisher finisher(mixing);
  pdl_wait();
  finisher.finish<STEP_WARPS, 4>(partials, blockIdx.x, gridDim.x);
}

struct HyperMixArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const float, 2> fn;
  Unaligned<const float, 1> base;
  Unaligned<const float, 1> scale;
  Contiguous<float, 3> partials;  // scratch [rows, PARTIALS, PITCH]
  Contiguous<float, 2> next_mix;
  int64_t row_blocks;
  int64_t iterations;
  float mix_eps;
  float norm_eps;
};

extern "C" int hyper_mix(const HyperMixArgs& a, cudaStream_t stream) {
  const int status = launch(partial_gemm, {dim3(PARTIALS, a.row_blocks), THREADS}, stream, a.streams.as<const uint4>(),
                            a.fn.as<const float4>(), a.partials.as<float2>(), a.streams.size[0]);
  const LaunchConfig finishing{dim3(a.streams.size[0]), 32};
  return status ? status : launch(finish, finishing, stream, a.partials.as<const float4>(), Mixing::of(a));
}
