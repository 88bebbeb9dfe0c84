// A sublayer's write to four streams of WIDTH values, and the next sublayer's normalised read of them.
//
// A thread holds eight columns. One multiprocessor moves a row too slowly, so a cluster of BLOCKS shares it.
#include <cuda_bf16.h>

#include "launch.cuh"
#include "pipeline.cuh"
#include "warp.cuh"

constexpr int COPIES = 4;
constexpr int MIX = (2 + COPIES) * COPIES;
constexpr int VECTORS = WIDTH / 8;
constexpr int THREADS = 128;
constexpr int BLOCKS = VECTORS / THREADS;
constexpr int WARPS = VECTORS / 32;  // of the whole row
static_assert(THREADS * BLOCKS * 8 == WIDTH && BLOCKS >= 2 && BLOCKS <= 8);

struct alignas(16) Vector {
  __nv_bfloat162 pairs[4];

  static __device__ __forceinline__ Vector nearest(const float (&values)[8]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.pairs[i] = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
    return vector;
  }
  static __device__ __forceinline__ Vector load(const uint4* source) {
    const uint4 bits = *source;
    return reinterpret_cast<const Vector&>(bits);
  }
  __device__ __forceinline__ void store(uint4* target) const { *target = *reinterpret_cast<const uint4*>(this); }
  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t pair = reinterpret_cast<const uint32_t&>(pairs[i / 2]);
    return __uint_as_float(i % 2 ? pair & 0xFFFF0000u : pair << 16);
  }
};

// The sum of one value per thread over the cluster: every warp sends its share to every block.
struct RowSum {
  Barrier arrived;
  alignas(16) float shares[WARPS];

  __device__ __forceinline__ void prepare() {
    if (threadIdx.x == 0) {
      arrived.init(1);
      arrived.arrive_expecting(sizeof(shares));
      publish_barriers();
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ __forceinline__ float of(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    const int lane = threadIdx.x % 32, warp = (blockIdx.x % BLOCKS * THREADS + threadIdx.x) / 32;
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane < BLOCKS) send_to_peer(shares + warp, value, arrived, lane);
    arrived.wait(0);
    float total = 0.0f;
#pragma unroll
    for (const float share : shares) total += share;
    return total;
  }
};

__global__ void __launch_bounds__(THREADS, 8)
    step(const uint4* streams, const uint4* output, const float* mix, const uint4* norm, uint4* written, uint4* read,
         float eps) {
  __shared__ RowSum squares;
  const int64_t row = blockIdx.x / BLOCKS;
  const int column = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
  release_successor();
  squares.prepare();
  const Vector weight = Vector::load(norm + column);
  await_predecessors();

  Vector old[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) old[i] = Vector::load(streams + (row * COPIES + i) * VECTORS + column);
  const Vector result = Vector::load(output + row * VECTORS + column);
  const float own_share = mix[row * MIX + min(threadIdx.x % 32, MIX - 1)];  // the lanes pass them round

  float values[8] = {};
#pragma unroll
  for (int j = 0; j < COPIES; ++j) {
    float sums[8];
    const float write = __shfl_sync(ALL_LANES, own_share, COPIES + j);
#pragma unroll
    for (int k = 0; k < 8; ++k) sums[k] = write * result[k];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const float carry = __shfl_sync(ALL_LANES, own_share, (2 + i) * COPIES + j);
#pragma unroll
      for (int k = 0; k < 8; ++k) sums[k] += carry * old[i][k];
    }
    const Vector stream = Vector::nearest(sums);
    stream.store(written + (row * COPIES + j) * VECTORS + column);
    const float share = __shfl_sync(ALL_LANES, own_share, j);
#pragma unroll
    for (int k = 0; k < 8; ++k) values[k] += share * stream[k];
  }
  const Vector mixed = Vector::nearest(values);
  float own = 0.0f;
#pragma unroll
  for (int k = 0; k < 8; ++k) own += mixed[k] * mixed[k];
  const float inverse_rms = rsqrtf(squares.of(own) * (1.0f / WIDTH) + eps);
#pragma unroll
  for (int k = 0; k < 8; ++k) values[k] = weight[k] * (mixed[k] * inverse_rms);
  Vector::nearest(values).store(read + row * VECTORS + column);
}

extern "C" int hyper_step(const uint4* streams, const uint4* output, const float* mix, const uint4* norm,
                          uint4* written, uint4* read, int64_t rows, float eps, cudaStream_t stream) {
  const LaunchShape shape{dim3(rows * BLOCKS), THREADS, 0, BLOCKS};
  return launch(step, shape, stream, streams, output, mix, norm, written, read, eps);
}
