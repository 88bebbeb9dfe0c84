// A sublayer's write to four streams of WIDTH values, and the next sublayer's normalised read of them.
//
// A thread holds eight columns. One multiprocessor moves a row too slowly, so a cluster of BLOCKS shares it.
#include "hyper.cuh"

constexpr int THREADS = 128;
constexpr int BLOCKS = VECTORS / THREADS;
constexpr int WARPS = VECTORS / 32;  // of the whole row
static_assert(THREADS * BLOCKS * 8 == WIDTH && BLOCKS >= 2 && BLOCKS <= 8);

__global__ void __launch_bounds__(THREADS, 8)
    step(const uint4* streams, const uint4* output, const float* mix, const uint4* norm, uint4* written, uint4* read,
         float eps) {
  __shared__ RowSquares<1, WARPS> squares;
  const int64_t row = blockIdx.x / BLOCKS;
  const int column = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
  pdl_launch_dependents();
  squares.prepare();
  const Vector weight = Vector::load(norm + column);
  pdl_wait();

  Vector old[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(streams + (row * COPIES + i) * VECTORS + column);
  const Vector result = Vector::load(output + row * VECTORS + column);
  const float own_share = mix[row * MIX + min(threadIdx.x % 32, MIX - 1)];  // the lanes pass them round

  const Vector mixed = write_and_read(
      old, result, [&](int i) { return __shfl_sync(ALL_LANES, own_share, i); },
      [&](int j, Vector stream) { stream.store(written + (row * COPIES + j) * VECTORS + column); });
  float own = sum_of_squares(mixed);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) own += __shfl_xor_sync(ALL_LANES, own, distance);
  squares.await_peers();
  if (threadIdx.x % 32 < BLOCKS) squares.send(0, column / 32, own, threadIdx.x % 32);
  normalized(mixed, weight, squares.inverse_rms(0, eps)).store(read + row * VECTORS + column);
}

extern "C" int hyper_step(const uint4* streams, const uint4* output, const float* mix, const uint4* norm,
                          uint4* written, uint4* read, int64_t rows, float eps, cudaStream_t stream) {
  const LaunchConfig shape{dim3(rows * BLOCKS), THREADS, 0, BLOCKS};
  return launch(step, shape, stream, streams, output, mix, norm, written, read, eps);
}
