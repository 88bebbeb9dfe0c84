// A step of many rows that also makes the new streams' mix, so that nothing has to read them again.
//
// A cluster of SPLITS blocks shares BLOCK_ROWS rows. In a step, a block takes SLICE vectors of each stream: its
// threads update them in shared memory, and then its warps multiply them. What is read waits there for its norm. Two
// blocks share an SM, so that one's start and end hide behind the other's steps.
#include "hyper_mix.cuh"

constexpr int THREADS = 32 * STEP_WARPS;
constexpr int BLOCK_ROWS = THREADS / SLICE, TILES = BLOCK_ROWS / 16;
constexpr int BUFFERS = 2;  // steps in shared memory
constexpr int FINISHED_ROWS = BLOCK_ROWS / SPLITS;
static_assert(SLICE == SPLITS, "each thread of a row sends its squares to one block");
static_assert(8 * FINISHED_ROWS == 32, "one warp finishes a block's share of the mixes");

// A step of one stream. Neighbouring rows are read together, so they are sent to different banks.
struct Slice {
  uint4 vectors[BLOCK_ROWS][SLICE];

  __device__ __forceinline__ uint4& at(int row, int vector) { return vectors[row][vector ^ (row % 2 * 4)]; }
  __device__ __forceinline__ uint4* own() { return &at(threadIdx.x / SLICE, threadIdx.x % SLICE); }
};

struct Stage {
  Slice streams[COPIES], output;
};

struct Shared {
  union {
    Stage stages[BUFFERS];
    Sums<TILES>::ByWarp<STEP_WARPS> by_warp;
  };
  uint4 mixed[STEPS][THREADS];
  alignas(8) float shares[BLOCK_ROWS][COPIES][MIX / COPIES];  // the mix, by the stream that it makes
  RowSquares<BLOCK_ROWS, 1> squares;
};

struct Operands {
  const uint4 *streams, *output;
  const float* mix;
  const uint4* norm;
  const float4* fn;
  uint4 *written, *read;
  float4* partials;
  int64_t rows;
  float eps;
  Mixing mixing;
};

// The blocks of a cluster take neighbouring slices, so that together they move long runs of memory.
__device__ __forceinline__ int column_of(int step) { return first_vector(step, blockIdx.x) + threadIdx.x % SLICE; }

// The row that a thread updates. Past the last row, it repeats that one and stores nothing.
struct OwnRow {
  const Operands& p;
  Shared& shared;
  int64_t wanted = int64_t(blockIdx.y) * BLOCK_ROWS + threadIdx.x / SLICE, index = min(wanted, p.rows - 1);
  bool real = wanted == index;
  float squares = 0.0f;

  __device__ __forceinline__ float& share(int i) const {
    return shared.shares[threadIdx.x / SLICE][i % COPIES][i / COPIES];
  }

  __device__ __forceinline__ void load_shares() const {
#pragma unroll
    for (int first = 0; first < MIX; first += SLICE) {
      const int i = first + threadIdx.x % SLICE;
      share(i) = __ldcg(p.mix + index * MIX + i);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void fetch(int step) const {
    if (step < STEPS) {
      Stage& stage = shared.stages[step % BUFFERS];
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        cp_async<16>(stage.streams[i].own(), p.streams + (index * COPIES + i) * VECTORS + column_of(step));
      cp_async<16>(stage.output.own(), p.output + index * VECTORS + column_of(step));
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void update(int step) {
    Stage& stage = shared.stages[step % BUFFERS];
    cp_async_wait<BUFFERS - 1>();  // a thread updates only what it fetched itself
    Vector old[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(stage.streams[i].own());
    const auto put = [&](int j, Vector stream) {
      stream.store(stage.streams[j].own());
      if (real) stream.store(p.written + (index * COPIES + j) * VECTORS + column_of(step));
    };
    const Vector mixed = write_and_read(old, Vector::load(stage.output.own()), [&](int i) { return share(i); }, put);
    squares += sum_of_squares(mixed);
    mixed.store(&shared.mixed[step][threadIdx.x]);
  }

  __device__ __forceinline__ void send_squares() const {
    shared.squares.await_peers();
    shared.squares.send(threadIdx.x / SLICE, 0, blockIdx.x, squares, threadIdx.x % SLICE);
  }

  __device__ __forceinline__ void store_read() const {
    Vector weights[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) weights[step] = Vector::load(p.norm + column_of(step));
    const float inverse_rms = shared.squares.inverse_rms(threadIdx.x / SLICE, p.eps);
#pragma unroll
    for (int step = 0; step < STEPS && real; ++step) {
      const Vector mixed = Vector::load(&shared.mixed[step][threadIdx.x]);
      normalized(mixed, weights[step], inverse_rms).store(p.read + index * VECTORS + column_of(step));
    }
  }
};

// A lane's part of the GEMM. No other lane uses its weights, so they go straight to its registers.
struct Multiplier {
  Fragment fragment;
  float4 fn[COLUMN_TILES][2];
  Sums<TILES> sums;

  __device__ __forceinline__ void load_weights(const Operands& p, int step) {
    const int vector = fragment.octet / SLICE * VECTORS + first_vector(step, blockIdx.x) + fragment.octet % SLICE;
#pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; ++i)
      fn[i / 2][i % 2] = __ldg(p.fn + (i / 2 * 8 + fragment.first) * (INPUTS / 4) + 2 * vector + i % 2);
  }

  __device__ __forceinline__ void add(Stage& stage) {
    Weights weights[COLUMN_TILES];
#pragma unroll
    for (int i = 0; i < COLUMN_TILES; ++i) weights[i] = Weights(fn[i][0], fn[i][1]);
    uint4 values[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      values[i] = stage.streams[fragment.octet / SLICE].at(fragment.first + 8 * i, fragment.octet % SLICE);
    sums.add(values, weights);
  }
};

__global__ void __launch_bounds__(THREADS, 2) advance(const __grid_constant__ Operands p) {
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  shared.squares.prepare();
  OwnRow own{p, shared};
  Multiplier multiplier;
  multiplier.load_weights(p, 0);
  pdl_wait();
#pragma unroll
  for (int step = 0; step < BUFFERS; ++step) own.fetch(step);
  own.load_shares();
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    own.update(step);
    __syncthreads();
    multiplier.add(shared.stages[step % BUFFERS]);
    multiplier.load_weights(p, min(step + 1, STEPS - 1));
    __syncthreads();
    own.fetch(step + BUFFERS);
  }
  own.send_squares();
  const int64_t first_row = int64_t(blockIdx.y) * BLOCK_ROWS, finished = first_row + blockIdx.x * FINISHED_ROWS;
  float2* partials = reinterpret_cast<float2*>(p.partials) + (first_row * SPLITS + blockIdx.x) * (PITCH / 2);
  multiplier.sums.store<SPLITS>(multiplier.fragment, shared.by_warp, partials,
                                min(p.rows - first_row, int64_t(BLOCK_ROWS)));
  cluster_arrive();
  own.store_read();
  MixFinisher finisher(p.mixing);
  cluster_wait();
  if (threadIdx.x < 32 && finished < p.rows) finisher.finish<1, 1>(p.partials, finished + threadIdx.x / 8, p.rows);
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
                   a.fn.as<const float4>(), a.written.as<uint4>(), a.read.as<uint4>(), a.partials.as<float4>(),
                   a.streams.size[0], a.eps, Mixing::of(a)};
  const LaunchConfig config{dim3(SPLITS, (p.rows + BLOCK_ROWS - 1) / BLOCK_ROWS), THREADS, sizeof(Shared), SPLITS};
  return launch(advance, config, stream, p);
}
