// A sublayer's write to four streams of WIDTH values, and the next sublayer's normalised read of them. With
// mailboxes, the sublayer's output is first summed over the ranks.
//
// A thread holds eight columns. One SM moves a row too slowly, so a cluster of BLOCKS shares it.
#include "mailboxes.cuh"

constexpr int THREADS = PACKET_THREADS;
constexpr int BLOCKS = VECTORS / THREADS;
static_assert(THREADS * BLOCKS * 8 == WIDTH && BLOCKS >= 2 && BLOCKS <= 8);

template <bool SUMS_RANKS>
__global__ void __launch_bounds__(THREADS, SUMS_RANKS ? 4 : 8)
    step(const uint4* streams, const uint4* output, Mailboxes* mailboxes, const float* mix, const uint4* norm,
         uint4* written, uint4* read, float eps) {
  __shared__ RowSquares<1, STEPS> squares;
  const int64_t row = blockIdx.x / BLOCKS;
  const int column = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
  pdl_launch_dependents();
  squares.prepare();
  const Vector weight = Vector::load(norm + column);
  pdl_wait();

  Vector old[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(streams + (row * COPIES + i) * VECTORS + column);
  Vector result = Vector::load(output + row * VECTORS + column);
  const float own_share = mix[row * MIX + min(threadIdx.x % 32, MIX - 1)];  // the lanes pass them round
  if constexpr (SUMS_RANKS) result = mailboxes->all_reduce(blockIdx.x, result);

  const Vector mixed = write_and_read(
      old, result, [&](int i) { return __shfl_sync(ALL_LANES, own_share, i); },
      [&](int j, Vector stream) { stream.store(written + (row * COPIES + j) * VECTORS + column); });
  const float own = sum_of_squares(mixed);
  const int slice = column / SLICE, block = threadIdx.x % SLICE;
  squares.await_peers();
  if (block < BLOCKS) squares.send(0, slice / SPLITS, slice % SPLITS, own, block);
  normalized(mixed, weight, squares.inverse_rms(0, eps)).store(read + row * VECTORS + column);
}

struct HyperStepArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const bf16, 2> output;
  Optional<Contiguous<int64_t, 1>> mailboxes;
  Contiguous<const float, 2> mix;
  Contiguous<const bf16, 1> norm;
  Contiguous<bf16, 3> written;
  Contiguous<bf16, 2> read;
  float eps;
};

extern "C" int hyper_step(const HyperStepArgs& a, cudaStream_t stream) {
  const LaunchConfig config{dim3(a.streams.size[0] * BLOCKS), THREADS, 0, BLOCKS};
  return launch(a.mailboxes.data ? step<true> : step<false>, config, stream, a.streams.as<const uint4>(),
                a.output.as<const uint4>(), a.mailboxes.as<Mailboxes>(), a.mix.data, a.norm.as<const uint4>(),
                a.written.as<uint4>(), a.read.as<uint4>(), a.eps);
}
