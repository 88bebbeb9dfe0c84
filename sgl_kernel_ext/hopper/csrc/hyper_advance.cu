// A step of many rows that also makes the new streams' mix, so that nothing has to read them again.
//
// The first kernel updates a band of columns in each block, and multiplies the new values while they are in
// registers. The second does what needs a whole row: the norm of what was read, and the mix's second half.
#include "hyper_finish.cuh"
#include "hyper_output.cuh"

struct Operands {
  const uint4* streams;
  Output output;
  const float* mix;
  const float4* fn;
  uint4 *written, *read;
  Partial* partials;
  int64_t rows;
};

// A tile's band of one tensor. Neighbouring rows are read together, so they are sent to different banks.
struct Patch {
  uint4 vectors[TILE_ROWS][BAND];

  __device__ __forceinline__ uint4* at(int row, int vector) { return &vectors[row][vector ^ (row % 2 * 4)]; }
};

template <bool SUMS_EXPERTS>
struct Stage {
  Patch streams[COPIES], outputs[1 + SUMS_EXPERTS * MAX_TOP_K];  // `Output::last`, and then the routed experts'
  float shares[TILE_ROWS][MIX + 4];                              // the rows' mixes, padded for the banks
  int chosen[TILE_ROWS][MAX_TOP_K];

  // A warp fetches a row. Past the last row, it repeats that one.
  __device__ __forceinline__ void fetch(const Operands& p, int64_t top) {
    const int own = threadIdx.x / 32, lane = threadIdx.x % 32, column = blockIdx.x * BAND + lane;
    const int64_t row = min(top + own, p.rows - 1);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      cp_async<16>(streams[i].at(own, lane), p.streams + (row * COPIES + i) * VECTORS + column);
    cp_async<16>(outputs[0].at(own, lane), p.output.last + row * VECTORS + column);
    if (lane < MIX / 4) cp_async<16>(shares[own] + 4 * lane, p.mix + row * MIX + 4 * lane);
    if constexpr (SUMS_EXPERTS) {
      const int64_t route = row * p.output.top_k;
#pragma unroll
      for (int rank = 0; rank < MAX_TOP_K; ++rank)
        if (rank < p.output.top_k)
          cp_async<16>(outputs[1 + rank].at(own, lane), p.output.routed + (route + rank) * VECTORS + column);
      if (lane < p.output.top_k) cp_async<4>(chosen[own] + lane, p.output.chosen + route + lane);
    }
  }

  __device__ __forceinline__ void update(const Operands& p, const Multiplier<OCTETS>& multiplier, int64_t top,
                                         TilePartials& partials) {
    const Fragment& f = multiplier.fragment;
    const auto own = [&](Patch& patch) { return Vector::load(patch.at(f.row, f.vector)); };
    const int64_t row = top + f.row;
    const Vector old[COPIES] = {own(streams[0]), own(streams[1]), own(streams[2]), own(streams[3])};
    Vector result = own(outputs[0]);
    if constexpr (SUMS_EXPERTS)
      result = p.output.sum(result, [&](int rank) { return own(outputs[1 + rank]); }, chosen[f.row]);
    Multiplier<OCTETS>::Sums sums;
    const auto put = [&](int j, Vector stream) {
      if (row < p.rows) stream.store(p.written + (row * COPIES + j) * VECTORS + multiplier.column());
      multiplier.add(sums, j, stream);
    };
    const Vector mixed = write_and_read(old, result, [&](int i) { return shares[f.row][i]; }, put);
    if (row < p.rows) mixed.store(p.read + row * VECTORS + multiplier.column());
    multiplier.share(sums, partials);
  }
};

constexpr int STAGES = 3;

template <bool SUMS_EXPERTS>
struct Shared {
  Stage<SUMS_EXPERTS> stages[STAGES];
  TilePartials partials[2];
};

// The grid is (BANDS, any number up to that of the tiles).
template <bool SUMS_EXPERTS>
__global__ void __launch_bounds__(THREADS, 1) advance(const __grid_constant__ Operands p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<SUMS_EXPERTS>*>(memory);
  const auto top = [](int turn) { return (int64_t(turn) * gridDim.y + blockIdx.y) * TILE_ROWS; };
  const auto fetch = [&](int turn) {
    if (top(turn) < p.rows) shared.stages[turn % STAGES].fetch(p, top(turn));
    cp_async_commit();
  };
  const Multiplier<OCTETS> multiplier(p.fn, blockIdx.x, 0);
  pdl_wait();
  pdl_launch_dependents();
  for (int turn = 0; turn < STAGES - 1; ++turn) fetch(turn);
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();  // this turn's tile is in, and every warp is done with the last one
    fetch(turn + STAGES - 1);
    if (turn > 0) multiplier.store(shared.partials[(turn - 1) % 2], p.partials, top(turn - 1), p.rows);
    if (top(turn) >= p.rows) return;
    shared.stages[turn % STAGES].update(p, multiplier, top(turn), shared.partials[turn % 2]);
  }
}

constexpr int NORM_THREADS = 128, NORM_PASSES = VECTORS / NORM_THREADS;

// A block takes a row. Its last warp makes the mix, and the others normalise `read` where it is.
__global__ void __launch_bounds__(NORM_THREADS + 32, NORM_PASSES <= 5 ? 5 : 3)
    finish_rows(uint4* read, const uint4* norm, float eps, const Partial* partials,
                const __grid_constant__ Mixing mixing) {
  __shared__ float slices[VECTORS / SLICE];
  pdl_launch_dependents();
  if (threadIdx.x >= NORM_THREADS) {
    MixFinisher finisher(mixing);
    pdl_wait();
    return finisher.finish(partials, blockIdx.x);
  }
  uint4* row = read + int64_t(blockIdx.x) * VECTORS;
  const auto column = [](int pass) { return pass * NORM_THREADS + threadIdx.x; };
  uint4 mixed[NORM_PASSES];
  pdl_wait();
#pragma unroll
  for (int i = 0; i < NORM_PASSES; ++i) mixed[i] = __ldcg(row + column(i));
#pragma unroll
  for (int i = 0; i < NORM_PASSES; ++i) slices[column(i) / SLICE] = sum_of_squares(Vector::load(mixed + i));
  named_barrier_sync(1, NORM_THREADS);
  const float factor = inverse_rms(slices, eps);
#pragma unroll
  for (int i = 0; i < NORM_PASSES; ++i)
    normalized(Vector::load(mixed + i), Vector::load(norm + column(i)), factor).store(row + column(i));
}

struct HyperAdvanceArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const bf16, 2> output;  // this and the next four are an `Output`
  Optional<Contiguous<const bf16, 3>> routed;
  Optional<Unaligned<const int, 1>> chosen;
  int64_t first_expert;
  int64_t experts;
  Contiguous<const float, 2> mix;
  Contiguous<const bf16, 1> norm;
  Contiguous<bf16, 3> written;
  Contiguous<bf16, 2> read;
  Contiguous<const float, 2> fn;
  Unaligned<const float, 1> base;
  Unaligned<const float, 1> scale;
  Contiguous<float, 3> partials;  // scratch: a `Partial` for each band of each row
  Contiguous<float, 2> next_mix;
  int64_t multiprocessors;
  int64_t iterations;
  float eps;
  float mix_eps;
  float norm_eps;
};

extern "C" int hyper_advance(const HyperAdvanceArgs& a, cudaStream_t stream) {
  const Operands p{a.streams.as<const uint4>(), Output::of(a), a.mix.data, a.fn.as<const float4>(),
                   a.written.as<uint4>(), a.read.as<uint4>(), a.partials.as<Partial>(), a.streams.size[0]};
  const dim3 grid(BANDS, row_groups(p.rows, a.multiprocessors));
  const int status = a.routed.data ? launch(advance<true>, {grid, THREADS, sizeof(Shared<true>)}, stream, p)
                                   : launch(advance<false>, {grid, THREADS, sizeof(Shared<false>)}, stream, p);
  return status ? status
                : launch(finish_rows, {dim3(p.rows), NORM_THREADS + 32}, stream, p.read, a.norm.as<const uint4>(),
                         a.eps, p.partials, Mixing::of(a));
}
