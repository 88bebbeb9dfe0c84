// A sublayer's write to four streams of WIDTH values, and a normalised read of them with weights made from the new
// streams themselves. With mailboxes, the sublayer's output is first summed over the ranks.
//
// A cluster of BLOCKS shares a row, and takes rows one after another. A thread holds eight columns, and keeps their
// weights in registers. There is one plan for every row count, and so one order of summation.
#include <algorithm>

#include "hyper_output.cuh"
#include "mailboxes.cuh"

constexpr int THREADS = PACKET_THREADS;
constexpr int BLOCKS = VECTORS / THREADS;
constexpr int WARPS = BLOCKS * THREADS / 32;  // of a cluster
static_assert(THREADS * BLOCKS * 8 == WIDTH && BLOCKS >= 2 && BLOCKS <= 8);

template <int VALUES>
__device__ __forceinline__ void sum_over_warp(float (&values)[VALUES]) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
}

// Sums over a cluster's threads. Two of these must take turns: a warp then sends its next part only after every warp
// has sent to the other, and so has read this one.
template <int VALUES>
struct ClusterSum {
  Mbarrier arrived;
  float parts[VALUES][WARPS];

  __device__ __forceinline__ void init() {
    arrived.init(1);
    arrived.arrive_expect_tx(sizeof(parts));
  }

  __device__ __forceinline__ void operator()(float (&values)[VALUES], int parity, bool again) {
    const int lane = threadIdx.x % 32, warp = (blockIdx.x * THREADS + threadIdx.x) / 32;
    sum_over_warp(values);
#pragma unroll
    for (int i = 0; i < VALUES; ++i)
      if (lane < BLOCKS) st_async(&parts[i][warp], values[i], arrived, lane);
    arrived.wait(parity);
    if (again && threadIdx.x == 0) arrived.arrive_expect_tx(sizeof(parts));
#pragma unroll
    for (int i = 0; i < VALUES; ++i) values[i] = lane < WARPS ? parts[i][lane] : 0.0f;
    sum_over_warp(values);
  }
};

struct Operands {
  const uint4* streams;
  Output output;
  Mailboxes* mailboxes;
  const float* mix;
  const uint4* norm;
  const float4* fn;
  const float *base, *scale;
  uint4 *written, *read;
  int64_t rows;
  float eps, mix_eps, norm_eps;
};

// What a thread reads of a row.
template <bool SUMS_EXPERTS>
struct Inputs {
  Vector streams[COPIES], output;
  float share;  // of the mix, which the lanes pass round

  __device__ __forceinline__ void load(const Operands& p, int64_t row, int column) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) streams[i] = Vector::load(p.streams + (row * COPIES + i) * VECTORS + column);
    share = p.mix[row * MIX + min(threadIdx.x % 32, MIX - 1)];
    output = p.output.load<SUMS_EXPERTS>(row, column);
  }
};

// A thread's columns of the rows of `fn` that make the read weights.
struct Reader {
  float4 fn[COPIES][COPIES][2];
  float base[COPIES], scale;

  __device__ __forceinline__ Reader(const Operands& p, int column) : scale(p.scale[0]) {
#pragma unroll
    for (int j = 0; j < COPIES; ++j) {
      base[j] = p.base[j];
#pragma unroll
      for (int i = 0; i < 2 * COPIES; ++i)
        fn[j][i / 2][i % 2] = p.fn[2 * ((j * COPIES + i / 2) * VECTORS + column) + i % 2];
    }
  }

  // Adds stream i to the products, and to the sum of squares that follows them.
  __device__ __forceinline__ void add(int i, Vector stream, float (&sums)[COPIES + 1]) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
#pragma unroll
      for (int j = 0; j < COPIES; ++j) sums[j] = fmaf(reinterpret_cast<const float*>(fn[j][i])[k], stream[k], sums[j]);
      sums[COPIES] = fmaf(stream[k], stream[k], sums[COPIES]);
    }
  }

  __device__ __forceinline__ Vector read(const Operands& p, const Vector (&streams)[COPIES],
                                         const float (&sums)[COPIES + 1]) const {
    const float factor = __fmul_rn(scale, rsqrtf(fmaf(sums[COPIES], 1.0f / (COPIES * WIDTH), p.norm_eps)));
    float values[8] = {};
#pragma unroll
    for (int j = 0; j < COPIES; ++j)
      add_weighted(values, __fadd_rn(sigmoid(fmaf(sums[j], factor, base[j])), p.mix_eps), streams[j]);
    return Vector::nearest(values);
  }
};

// The grid is (BLOCKS, any number up to that of the rows).
template <bool SUMS_EXPERTS, bool SUMS_RANKS>
__global__ void __launch_bounds__(THREADS, 2) enter(const __grid_constant__ Operands p) {
  __shared__ ClusterSum<COPIES + 1> sum_products;
  __shared__ ClusterSum<1> sum_squares;
  const int column = blockIdx.x * THREADS + threadIdx.x;
  pdl_launch_dependents();
  if (threadIdx.x == 0) sum_products.init(), sum_squares.init(), fence_barrier_init();
  cluster_arrive_relaxed();
  const Reader reader(p, column);
  const Vector weight = Vector::load(p.norm + column);
  cluster_wait();
  pdl_wait();

  Inputs<SUMS_EXPERTS> next;
  next.load(p, blockIdx.y, column);
  int parity = 0;
#pragma unroll 1
  for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y, parity ^= 1) {
    auto own = next;
    if constexpr (SUMS_RANKS) own.output = p.mailboxes->all_reduce(row * BLOCKS + blockIdx.x, own.output);
    const bool again = row + gridDim.y < p.rows;
    if (again) next.load(p, row + gridDim.y, column);

    Vector streams[COPIES];
    float sums[COPIES + 1] = {};
    const auto put = [&](int j, Vector stream) {
      stream.store(p.written + (row * COPIES + j) * VECTORS + column);
      reader.add(j, streams[j] = stream, sums);
    };
    write_streams(own.streams, own.output, [&](int i) { return __shfl_sync(ALL_LANES, own.share, i); }, put);
    sum_products(sums, parity, again);
    const Vector mixed = reader.read(p, streams, sums);
    float squares[] = {mixed.squared()};
    sum_squares(squares, parity, again);
    normalized(mixed, weight, rsqrtf(fmaf(squares[0], 1.0f / WIDTH, p.eps))).store(p.read + row * VECTORS + column);
  }
}

// How many clusters the GPU runs at once, which depends on how its SMs are grouped. It is at least 1.
template <typename Kernel>
int resident_clusters(Kernel kernel, LaunchConfig config) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {config.cluster.x, config.cluster.y, config.cluster.z};
  const cudaLaunchConfig_t full{config.grid, config.block, config.shared_bytes, nullptr, &cluster, 1};
  int count = 0;
  cudaOccupancyMaxActiveClusters(&count, kernel, &full);  // if this fails, so does the launch
  return max(count, 1);
}

struct HyperEnterArgs {
  Contiguous<const bf16, 3> streams;
  Contiguous<const bf16, 2> output;  // this and the next four are an `Output`
  Optional<Contiguous<const bf16, 3>> routed;
  Optional<Unaligned<const int, 1>> chosen;
  int64_t first_expert;
  int64_t experts;
  Optional<Contiguous<int64_t, 1>> mailboxes;
  Contiguous<const float, 2> mix;
  Contiguous<const bf16, 1> norm;
  Contiguous<const float, 2> fn;
  Unaligned<const float, 1> base;
  Unaligned<const float, 1> scale;
  Contiguous<bf16, 3> written;
  Contiguous<bf16, 2> read;
  float eps;
  float mix_eps;
  float norm_eps;
};

extern "C" int hyper_enter(const HyperEnterArgs& a, cudaStream_t stream) {
  const Operands p{a.streams.as<const uint4>(), Output::of(a), a.mailboxes.as<Mailboxes>(), a.mix.data,
                   a.norm.as<const uint4>(), a.fn.as<const float4>(), a.base.data, a.scale.data, a.written.as<uint4>(),
                   a.read.as<uint4>(), a.streams.size[0], a.eps, a.mix_eps, a.norm_eps};
  static const int64_t wave = resident_clusters(enter<true, true>, {BLOCKS, THREADS, 0, BLOCKS});
  const LaunchConfig config{dim3(BLOCKS, std::min(p.rows, wave)), THREADS, 0, BLOCKS};
  const auto kernel = a.routed.data ? p.mailboxes ? enter<true, true> : enter<true, false>
                                    : p.mailboxes ? enter<false, true> : enter<false, false>;
  return launch(kernel, config, stream, p);
}
