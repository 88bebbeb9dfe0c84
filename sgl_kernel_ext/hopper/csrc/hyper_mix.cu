// The mix of streams that are in global memory. A block makes one octet of outputs, so that few rows reach many SMs.
#include "hyper_finish.cuh"

constexpr int RESIDENT_BLOCKS = 4;  // of an SM, which leaves a block small enough to run beside the experts' GEMM

// The grid is (OCTETS, BANDS, any number up to that of the tiles).
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    partial_gemm(const uint4* streams, const float4* fn, Partial* partials, int64_t rows) {
  __shared__ TilePartials tile;
  pdl_launch_dependents();
  const Multiplier<1> multiplier(fn, blockIdx.y, blockIdx.x);
  pdl_wait();
  uint4 values[COPIES];
  const auto load = [&](int64_t top) {
    const int64_t row = min(top + multiplier.fragment.row, rows - 1);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) values[i] = __ldcg(streams + (row * COPIES + i) * VECTORS + multiplier.column());
  };
  const int stride = gridDim.z * TILE_ROWS;
  load(blockIdx.z * TILE_ROWS);
#pragma unroll 1
  for (int64_t top = blockIdx.z * TILE_ROWS; top < rows; top += stride) {
    Multiplier<1>::Sums sums;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) multiplier.add(sums, i, Vector::load(values + i));
    multiplier.share(sums, tile);
    if (top + stride < rows) load(top + stride);
    __syncthreads();
    multiplier.store(tile, partials, top, rows);
    __syncthreads();
  }
}

// A warp takes a row.
__global__ void __launch_bounds__(32, 1) finish(const Partial* partials, const __grid_constant__ Mixing mixing) {
  pdl_launch_dependents();
  MixFinisher finisher(mixing);
  pdl_wait();
  finisher.finish(partials, blockIdx.x);
}

struct HyperMixArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const float, 2> fn;
  Unaligned<const float, 1> base;
  Unaligned<const float, 1> scale;
  Contiguous<float, 3> partials;  // scratch: a `Partial` for each band of each row
  Contiguous<float, 2> next_mix;
  int64_t multiprocessors;
  int64_t iterations;
  float mix_eps;
  float norm_eps;
};

extern "C" int hyper_mix(const HyperMixArgs& a, cudaStream_t stream) {
  const int64_t rows = a.streams.size[0];
  const dim3 grid(OCTETS, BANDS, row_groups(rows, RESIDENT_BLOCKS * a.multiprocessors / OCTETS));
  Partial* partials = a.partials.as<Partial>();
  const int status = launch(partial_gemm, {grid, THREADS}, stream, a.streams.as<const uint4>(),
                            a.fn.as<const float4>(), partials, rows);
  return status ? status : launch(finish, {dim3(rows), 32}, stream, partials, Mixing::of(a));
}
