// A step of many rows that also multiplies the new streams for their mix, so that nothing has to read them again.
//
// A cluster of SPLITS blocks shares BLOCK_ROWS rows. In a step, a block takes SLICE vectors of each stream: its
// threads renew them in shared memory, and then its warps multiply them. What is read waits there for its norm.
#include "hyper_mix.cuh"

constexpr int SLICE = STEP / 8 / COPIES;
constexpr int PASS = THREADS / SLICE;  // rows
constexpr int OWN_ROWS = BLOCK_ROWS / PASS;
static_assert(SLICE == SPLITS, "each thread of a row sends its squares to one block");

using Slice = Tile<uint4, BLOCK_ROWS, SLICE, 4>;

struct Stage {
  Slice streams[COPIES], output;
  WeightTile weights;
};

struct Shared {
  union {
    Stage stages[BUFFERS];
    Sums::ByWarp by_warp;
  };
  uint4 mixed[STEPS][OWN_ROWS][THREADS];
  RowSquares<BLOCK_ROWS, SPLITS> squares;
};

struct Operands {
  const uint4 *streams, *output;
  const float* mix;
  const uint4* norm;
  const float4* fn;
  uint4 *written, *read;
  float2* partials;
  int64_t rows;
  float eps;
};

// The blocks of a cluster take neighbouring slices, so that together they move long runs of memory.
__device__ __forceinline__ int first_column(int step) { return (step * SPLITS + blockIdx.x) * SLICE; }

// One of the rows that a thread renews. Past the last row, it repeats that one and stores nothing.
struct OwnRow {
  int in_block;
  int64_t index;
  bool real;
  float shares[MIX];
  float squares = 0.0f;

  __device__ __forceinline__ void locate(const Operands& p, int turn) {
    in_block = turn * PASS + threadIdx.x / SLICE;
    index = int64_t(blockIdx.y) * BLOCK_ROWS + in_block;
    real = index < p.rows;
    index = min(index, p.rows - 1);
  }

  __device__ __forceinline__ uint4* in(Slice& slice) const { return &slice.at(in_block, threadIdx.x % SLICE); }

  __device__ __forceinline__ void fetch(const Operands& p, Stage& stage, int column) const {
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      cp_async<16>(in(stage.streams[i]), p.streams + (index * COPIES + i) * VECTORS + column);
    cp_async<16>(in(stage.output), p.output + index * VECTORS + column);
  }

  __device__ __forceinline__ Vector renew(const Operands& p, Stage& stage, int column) {
    Vector old[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(in(stage.streams[i]));
    const auto put = [&](int j, Vector stream) {
      stream.store(in(stage.streams[j]));
      if (real) stream.store(p.written + (index * COPIES + j) * VECTORS + column);
    };
    const Vector mixed = write_and_read(old, Vector::load(in(stage.output)), [&](int i) { return shares[i]; }, put);
    squares += sum_of_squares(mixed);
    return mixed;
  }
};

__device__ __forceinline__ void fetch_step(const Operands& p, Shared& shared, const OwnRow (&own)[OWN_ROWS], int step) {
  if (step < STEPS) {
    constexpr int CHUNKS = STEP / 4;
    Stage& stage = shared.stages[step % BUFFERS];
#pragma unroll
    for (const OwnRow& row : own) row.fetch(p, stage, first_column(step) + threadIdx.x % SLICE);
    const int chunk = threadIdx.x % CHUNKS, stream = chunk / (2 * SLICE);
    const float4* fn = p.fn + 2 * (stream * VECTORS + first_column(step)) + chunk % (2 * SLICE);
#pragma unroll
    for (int first = 0; first < OUTPUTS; first += THREADS / CHUNKS) {
      const int output = first + threadIdx.x / CHUNKS;
      cp_async<16>(&stage.weights.at(output, chunk), fn + output * (INPUTS / 4));
    }
  }
  cp_async_commit();
}

__device__ __forceinline__ void send_squares(Shared& shared, OwnRow (&own)[OWN_ROWS]) {
  shared.squares.await_peers();
#pragma unroll
  for (OwnRow& row : own) {
#pragma unroll
    for (int distance = 1; distance < SLICE; distance *= 2)
      row.squares += __shfl_xor_sync(ALL_LANES, row.squares, distance);
    shared.squares.send(row.in_block, blockIdx.x, row.squares, threadIdx.x % SLICE);
  }
}

__device__ __forceinline__ void store_read(const Operands& p, Shared& shared, const OwnRow (&own)[OWN_ROWS]) {
  Vector weights[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    weights[step] = Vector::load(p.norm + first_column(step) + threadIdx.x % SLICE);
#pragma unroll
  for (int turn = 0; turn < OWN_ROWS; ++turn) {
    const float inverse_rms = shared.squares.inverse_rms(own[turn].in_block, p.eps);
    uint4* read = p.read + own[turn].index * VECTORS + threadIdx.x % SLICE;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const Vector mixed = Vector::load(&shared.mixed[step][turn][threadIdx.x]);
      if (own[turn].real) normalized(mixed, weights[step], inverse_rms).store(read + first_column(step));
    }
  }
}

__global__ void __launch_bounds__(THREADS, 1) advance(const __grid_constant__ Operands p) {
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  shared.squares.prepare();
  OwnRow own[OWN_ROWS];
#pragma unroll
  for (int turn = 0; turn < OWN_ROWS; ++turn) own[turn].locate(p, turn);
  pdl_wait();
#pragma unroll 1
  for (int step = 0; step < BUFFERS; ++step) fetch_step(p, shared, own, step);
#pragma unroll
  for (OwnRow& row : own) {
#pragma unroll
    for (int i = 0; i < MIX; ++i) row.shares[i] = p.mix[row.index * MIX + i];
  }

  const Place place;
  Sums sums;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    Stage& stage = shared.stages[step % BUFFERS];
    cp_async_wait<BUFFERS - 1>();  // a thread renews only what it fetched itself
#pragma unroll
    for (int turn = 0; turn < OWN_ROWS; ++turn)
      own[turn].renew(p, stage, first_column(step) + threadIdx.x % SLICE).store(&shared.mixed[step][turn][threadIdx.x]);
    __syncthreads();
    add_step(sums, place, stage.weights, stage.streams[place.octet / SLICE], place.octet % SLICE);
    __syncthreads();
    fetch_step(p, shared, own, step + BUFFERS);
  }
  send_squares(shared, own);
  const int64_t first_row = int64_t(blockIdx.y) * BLOCK_ROWS;
  sums.store(place, shared.by_warp, p.partials + (first_row * SPLITS + blockIdx.x) * (PITCH / 2),
             min(p.rows - first_row, int64_t(BLOCK_ROWS)));
  store_read(p, shared, own);
}

// `partials` is scratch: float32 [rows, SPLITS, PITCH].
extern "C" int hyper_advance(const uint4* streams, const uint4* output, const float* mix, const uint4* norm,
                             uint4* written, uint4* read, float eps, const float4* fn, const float* base,
                             const float* scale, float2* partials, float4* next_mix, int64_t rows, int64_t iterations,
                             float mix_eps, float norm_eps, cudaStream_t stream) {
  const Operands p{streams, output, mix, norm, fn, written, read, partials, rows, eps};
  const LaunchConfig shape{dim3(SPLITS, (rows + BLOCK_ROWS - 1) / BLOCK_ROWS), THREADS, sizeof(Shared), SPLITS};
  if (const int status = launch(advance, shape, stream, p)) return status;
  return launch_finish(partials, base, scale, next_mix, rows, iterations, mix_eps, norm_eps, stream);
}
