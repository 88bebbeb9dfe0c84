// A sublayer's write to four streams of WIDTH values, and the next sublayer's normalised read of them. With
// mailboxes, the sublayer's output is first summed over the ranks.
//
// A thread holds eight columns. One SM moves a row too slowly, so a cluster of BLOCKS shares it.
#include "hyper_output.cuh"
#include "mailboxes.cuh"

constexpr int THREADS = PACKET_THREADS;
constexpr int BLOCKS = VECTORS / THREADS;
static_assert(THREADS * BLOCKS * 8 == WIDTH && BLOCKS >= 2 && BLOCKS <= 8);

// The sums of squares of a row's slices, which every block of its cluster is sent.
struct RowSquares {
  Mbarrier arrived;
  float slices[VECTORS / SLICE];

  __device__ __forceinline__ void prepare() {
    if (threadIdx.x == 0) {
      arrived.init(1);
      arrived.arrive_expect_tx(sizeof(slices));
      fence_barrier_init();
    }
    cluster_arrive_relaxed();
  }

  // For every thread of the cluster, with the vector that it holds.
  __device__ __forceinline__ void exchange(Vector vector, int column) {
    const float own = sum_of_squares(vector);
    cluster_wait();
    if (const int block = threadIdx.x % SLICE; block < BLOCKS) st_async(slices + column / SLICE, own, arrived, block);
    arrived.wait(0);
  }
};

template <bool SUMS_EXPERTS, bool SUMS_RANKS>
__global__ void __launch_bounds__(THREADS, SUMS_RANKS ? 4 : SUMS_EXPERTS ? 6 : 8)
    step(const uint4* streams, Output output, Mailboxes* mailboxes, const float* mix, const uint4* norm,
         uint4* written, uint4* read, float eps) {
  __shared__ RowSquares squares;
  const int64_t row = blockIdx.x / BLOCKS;
  const int column = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
  pdl_launch_dependents();
  squares.prepare();
  const Vector weight = Vector::load(norm + column);
  pdl_wait();

  Vector old[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(streams + (row * COPIES + i) * VECTORS + column);
  const float own_share = mix[row * MIX + min(threadIdx.x % 32, MIX - 1)];  // the lanes pass them round
  Vector result = output.load<SUMS_EXPERTS>(row, column);
  if constexpr (SUMS_RANKS) result = mailboxes->all_reduce(blockIdx.x, result);

  const Vector mixed = write_and_read(
      old, result, [&](int i) { return __shfl_sync(ALL_LANES, own_share, i); },
      [&](int j, Vector stream) { stream.store(written + (row * COPIES + j) * VECTORS + column); });
  squares.exchange(mixed, column);
  normalized(mixed, weight, inverse_rms(squares.slices, eps)).store(read + row * VECTORS + column);
}

struct HyperStepArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const bf16, 2> output;  // this and the next four are an `Output`
  Optional<Contiguous<const bf16, 3>> routed;
  Optional<Unaligned<const int, 1>> chosen;
  int64_t first_expert;
  int64_t experts;
  Optional<Contiguous<int64_t, 1>> mailboxes;
  Contiguous<const float, 2> mix;
  Contiguous<const bf16, 1> norm;
  Contiguous<bf16, 3> written;
  Contiguous<bf16, 2> read;
  float eps;
};

extern "C" int hyper_step(const HyperStepArgs& a, cudaStream_t stream) {
  const LaunchConfig config{dim3(a.streams.size[0] * BLOCKS), THREADS, 0, BLOCKS};
  const auto kernel = a.routed.data ? a.mailboxes.data ? step<true, true> : step<true, false>
                                    : a.mailboxes.data ? step<false, true> : step<false, false>;
  return launch(kernel, config, stream, a.streams.as<const uint4>(), Output::of(a), a.mailboxes.as<Mailboxes>(),
                a.mix.data, a.norm.as<const uint4>(), a.written.as<uint4>(), a.read.as<uint4>(), a.eps);
}
