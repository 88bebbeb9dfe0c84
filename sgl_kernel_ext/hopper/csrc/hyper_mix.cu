// The mix of streams that are in global memory.
#include "hyper_finish.cuh"

constexpr int MANY_ROWS = 1024;

// A block makes one octet of outputs, so that few rows reach many SMs. It is small enough to run beside the experts.
struct FewRows {
  static constexpr int OWN_OCTETS = 1, TILES_IN_FLIGHT = 1, RESIDENT_BLOCKS = 4;
};

// A block makes all outputs, so that the streams are read once.
struct ManyRows {
  static constexpr int OWN_OCTETS = OCTETS, TILES_IN_FLIGHT = 4, RESIDENT_BLOCKS = 1;
};

// The grid is (OCTETS / OWN_OCTETS, BANDS, any number up to that of the tiles).
template <typename Blocking>
__global__ void __launch_bounds__(THREADS, Blocking::RESIDENT_BLOCKS)
    partial_gemm(const uint4* streams, const float4* fn, Partial* partials, int64_t rows) {
  constexpr int COUNT = Blocking::OWN_OCTETS, DEPTH = Blocking::TILES_IN_FLIGHT;
  __shared__ TilePartials tiles[DEPTH];
  pdl_launch_dependents();
  const Multiplier<COUNT> multiplier(fn, blockIdx.y, blockIdx.x * COUNT);
  pdl_wait();
  uint4 values[DEPTH][COPIES];
  const auto load = [&](int turn, int64_t top) {
    if (top >= rows) return;
    const int64_t row = min(top + multiplier.fragment.row, rows - 1);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      values[turn][i] = __ldcg(streams + (row * COPIES + i) * VECTORS + multiplier.column());
  };
  const int stride = gridDim.z * TILE_ROWS;
#pragma unroll
  for (int turn = 0; turn < DEPTH; ++turn) load(turn, blockIdx.z * TILE_ROWS + turn * stride);
#pragma unroll 1
  for (int64_t top = blockIdx.z * TILE_ROWS;;) {
#pragma unroll
    for (int turn = 0; turn < DEPTH; ++turn, top += stride) {
      if (top >= rows) return;
      typename Multiplier<COUNT>::Sums sums;
#pragma unroll
      for (int i = 0; i < COPIES; ++i) multiplier.add(sums, i, Vector::load(values[turn] + i));
      multiplier.share(sums, tiles[turn]);
      load(turn, top + DEPTH * stride);
      __syncthreads();
      multiplier.store(tiles[turn], partials, top, rows);
      if (DEPTH == 1) __syncthreads();
    }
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
  Partial* partials = a.partials.as<Partial>();
  const auto multiply = [&](auto blocking) {
    constexpr int PARTS = OCTETS / blocking.OWN_OCTETS;
    const dim3 grid(PARTS, BANDS, row_groups(rows, blocking.RESIDENT_BLOCKS * a.multiprocessors / PARTS));
    return launch(partial_gemm<decltype(blocking)>, {grid, THREADS}, stream, a.streams.as<const uint4>(),
                  a.fn.as<const float4>(), partials, rows);
  };
  const int status = rows < MANY_ROWS ? multiply(FewRows()) : multiply(ManyRows());
  return status ? status : launch(finish, {dim3(rows), 32}, stream, partials, Mixing::of(a));
}
