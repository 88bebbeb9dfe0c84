// A step of many rows that also multiplies the new streams for their mix, so that nothing has to read them again.
//
// A cluster of SPLITS blocks shares BLOCK_ROWS rows. In a step, a block takes SLICE vectors of each stream: its
// threads update them in shared memory, and then its warps multiply them. What is read waits there for its norm.
#include "hyper_mix.cuh"

constexpr int TILES = 4, BLOCK_ROWS = 16 * TILES;
constexpr int THREADS = 32 * STEP_WARPS;
constexpr int STEP = COPIES * SLICE * 8;  // inputs
constexpr int BUFFERS = 2;                // steps in shared memory
constexpr int PASS = THREADS / SLICE;  // rows
constexpr int OWN_ROWS = BLOCK_ROWS / PASS;
static_assert(SLICE == SPLITS, "each thread of a row sends its squares to one block");

// A step's operands in shared memory. Neighbouring rows are read together, and FLIP sends them to different banks.
template <typename Chunk, int ROWS, int CHUNKS, int FLIP>
struct Tile {
  Chunk chunks[ROWS][CHUNKS];

  __device__ __forceinline__ Chunk& at(int row, int chunk) { return chunks[row][chunk ^ (row % 2 * FLIP)]; }
};

using Slice = Tile<uint4, BLOCK_ROWS, SLICE, 4>;
using WeightTile = Tile<float4, OUTPUTS, STEP / 4, 1>;

// Adds a step, in which this lane's inputs are the chunk `chunk` of `tile`.
__device__ __forceinline__ void add_step(Sums<TILES>& sums, const Fragment& fragment, WeightTile& fn, Slice& tile,
                                         int chunk) {
  Weights weights[COLUMN_TILES];
#pragma unroll
  for (int i = 0; i < COLUMN_TILES; ++i) {
    const int output = 8 * i + fragment.first;
    weights[i] = Weights(fn.at(output, 2 * fragment.octet), fn.at(output, 2 * fragment.octet + 1));
  }
  uint4 values[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) values[i] = tile.at(fragment.first + 8 * i, chunk);
  sums.add(values, weights);
}

struct Stage {
  Slice streams[COPIES], output;
  WeightTile weights;
};

struct Shared {
  union {
    Stage stages[BUFFERS];
    Sums<TILES>::ByWarp<STEP_WARPS> by_warp;
  };
  uint4 mixed[STEPS][OWN_ROWS][THREADS];
  RowSquares<BLOCK_ROWS, 1> squares;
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
__device__ __forceinline__ int first_column(int step) { return first_vector(step, blockIdx.x); }

// One of the rows that a thread updates. Past the last row, it repeats that one and stores nothing.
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

  __device__ __forceinline__ Vector update(const Operands& p, Stage& stage, int column) {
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
  for (OwnRow& row : own) shared.squares.send(row.in_block, 0, blockIdx.x, row.squares, threadIdx.x % SLICE);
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

  const Fragment fragment;
  Sums<TILES> sums;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    Stage& stage = shared.stages[step % BUFFERS];
    cp_async_wait<BUFFERS - 1>();  // a thread updates only what it fetched itself
#pragma unroll
    for (int turn = 0; turn < OWN_ROWS; ++turn) {
      const Vector mixed = own[turn].update(p, stage, first_column(step) + threadIdx.x % SLICE);
      mixed.store(&shared.mixed[step][turn][threadIdx.x]);
    }
    __syncthreads();
    add_step(sums, fragment, stage.weights, stage.streams[fragment.octet / SLICE], fragment.octet % SLICE);
    __syncthreads();
    fetch_step(p, shared, own, step + BUFFERS);
  }
  send_squares(shared, own);
  const int64_t first_row = int64_t(blockIdx.y) * BLOCK_ROWS;
  sums.store<SPLITS>(fragment, shared.by_warp, p.partials + (first_row * SPLITS + blockIdx.x) * (PITCH / 2),
                     min(p.rows - first_row, int64_t(BLOCK_ROWS)));
  store_read(p, shared, own);
}

struct HyperAdvanceArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const bf16, 2> output;
  Contiguous<const float, 2> mix;
  Contiguous<const bf16, 1> norm;
  Contiguous<bf16, 3> written;
  Contiguous<bf16, 2> read;
  Contiguous<const float, 2> fn;
  Unaligned<const float, 1> base;
  Unaligned<const float, 1> scale;
  Contiguous<float, 3> partials;  // scratch [rows, SPLITS, PITCH]
  Contiguous<float, 2> next_mix;
  int64_t iterations;
  float eps;
  float mix_eps;
  float norm_eps;
};

extern "C" int hyper_advance(const HyperAdvanceArgs& a, cudaStream_t stream) {
  const Operands p{a.streams.as<const uint4>(), a.output.as<const uint4>(), a.mix.data, a.norm.as<const uint4>(),
                   a.fn.as<const float4>(), a.written.as<uint4>(), a.read.as<uint4>(), a.partials.as<float2>(),
                   a.streams.size[0], a.eps};
  const LaunchConfig config{dim3(SPLITS, (p.rows + BLOCK_ROWS - 1) / BLOCK_ROWS), THREADS, sizeof(Shared), SPLITS};
  const int status = launch(advance, config, stream, p);
  return status ? status : launch_finish<1>(a, stream);
}
