// The routed experts, as four kernels: plan and quantise, the up product, quantise, the down product.
// Macros: HIDDEN and INNER are the model's widths, and TILE_ROUTES is the most routes in a tile. WARPS and RING_STAGES
// shape a product's block (see experts_product.cuh).
#include <algorithm>

#include "experts_product.cuh"
#include "mma.cuh"

constexpr int INPUT_THREADS = 320;
constexpr int INNER_THREADS = 96;
constexpr int ROUTES_PER_PLANNER = 2560;
constexpr int MAX_PLANNERS = 64;
constexpr int UP_PREVIEW_SHARE = 4, DOWN_PREVIEW_SHARE = 3;  // in all, about what memory delivers in 2 us

__host__ __device__ constexpr int padded(int width) { return ceil_div(width, STEP) * STEP; }

// The start of each matrix that the first row chose. Spare blocks fetch it into L2, which keeps the memory busy
// while a product waits for its inputs.
struct Preview {
  const Strip* strips;
  int strips_per_expert;
  int share;  // strips of each matrix for one block

  __device__ __forceinline__ void fetch(const Routing& routing, int block) const {
    const int first = block * share, count = min(share, strips_per_expert - first);
    for (int rank = threadIdx.x; rank < routing.top_k && count > 0; rank += blockDim.x) {
      const int64_t expert = routing.expert_of(rank);
      if (routing.is_local(expert)) tma_prefetch_l2(strips + expert * strips_per_expert + first, count * sizeof(Strip));
    }
  }
};

// The rows that a product reads.
struct Quantized {
  uint8_t* codes;
  __nv_bfloat162* scales;
};

// The largest of the threads' values.
template <int THREADS>
__device__ __forceinline__ uint32_t block_max(uint32_t value) {
  __shared__ uint32_t peaks[THREADS / 32];
  peaks[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, value);
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, peaks[threadIdx.x % 32 % (THREADS / 32)]);
}

// Rounds a row to e4m3 under the Q8 scale of its largest block. Scales are powers of two, so this is Q8's rounding
// for every value that stays a normal number. Within a step, the codes are put in the order in which the product's
// lanes hold weights: input 32 * t + 8 * j + 4 * h + i goes to 32 * j + 16 * h + 4 * t + i.
template <int WIDTH, int THREADS>
__device__ __forceinline__ void quantize_row(const __nv_bfloat16* row, const Quantized& into, int64_t index) {
  constexpr int PASSES = ceil_div(padded(WIDTH) / 8, THREADS);
  uint4 values[PASSES];
  uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int chunk = i * THREADS + threadIdx.x;
    values[i] = chunk < WIDTH / 8 ? __ldcg(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
  }
#pragma unroll
  for (const uint4& eight : values)
    for (const uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) peak = __vmaxu2(peak, pair & 0x7FFF7FFF);
  peak = block_max<THREADS>(max(peak << 16, peak & 0xFFFF0000));
  const uint32_t exponent = (__float_as_uint(fmaxf(__uint_as_float(peak), 1e-4f) * (1 / 448.f)) + 0x7FFFFF) >> 23;
  const float scale = peak < 0x7F800000 ? __uint_as_float(exponent << 23) : NAN;
  if (threadIdx.x == 0) into.scales[index] = __float2bfloat162_rn(scale);
  const float multiplier = __uint_as_float((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int chunk = i * THREADS + threadIdx.x, t = threadIdx.x / 4 % 4, j = threadIdx.x % 4;
    const uint32_t low = bf16_to_e4m3(values[i].x, values[i].y, multiplier);
    const uint32_t high = bf16_to_e4m3(values[i].z, values[i].w, multiplier);
    const uint32_t other = __shfl_xor_sync(ALL_LANES, t % 2 ? low : high, 4);  // to write 8 adjacent bytes each
    uint8_t* to = into.codes + index * padded(WIDTH) + chunk / 16 * STEP + 32 * j + 16 * (t % 2) + 8 * (t / 2);
    if (chunk < padded(WIDTH) / 8) *reinterpret_cast<uint2*>(to) = t % 2 ? uint2{other, high} : uint2{low, other};
  }
}

// The first blocks plan, the next quantise a row each, and the rest preview.
__global__ void __launch_bounds__(INPUT_THREADS)
    expert_inputs(const __nv_bfloat16* x, int64_t stride, int rows, Routing routing, int planners, Plan* plan,
                  Quantized quantized, Preview up) {
  pdl_launch_dependents();
  pdl_wait();
  const int row = int(blockIdx.x) - planners;
  if (row >= rows)
    up.fetch(routing, row - rows);
  else if (row >= 0)
    quantize_row<HIDDEN, INPUT_THREADS>(x + row * stride, quantized, row);
  else if (routing.routes > 32)
    make_plan(routing, blockIdx.x, planners, plan);
  else if (threadIdx.x < 32)
    make_short_plan(routing, plan);
}

// The first blocks quantise a route each, and the rest preview. The up product has waited before releasing this
// kernel, so the routing is complete. A route whose expert is elsewhere is never read or written.
__global__ void __launch_bounds__(INNER_THREADS)
    expert_inner(const __nv_bfloat16* inner, Routing routing, Quantized quantized, Preview down) {
  pdl_launch_dependents();
  const int64_t route = blockIdx.x;
  if (route >= routing.routes) return down.fetch(routing, route - routing.routes);
  const bool local = routing.is_local(routing.expert_of(route));
  pdl_wait();
  if (local) quantize_row<INNER, INNER_THREADS>(inner + route * INNER, quantized, route);
}

template <int INPUTS, int OUTPUTS, bool ACTIVATED>
int launch_product(const Product& product, int tiles, int multiprocessors, cudaStream_t stream) {
  using Thread = ProductThread<INPUTS, OUTPUTS, ACTIVATED>;
  constexpr size_t BYTES = std::max(sizeof(typename Thread::Shared), EXCLUSIVE_SHARED_BYTES);
  static_assert(BYTES <= 227 * 1024);
  const int blocks = std::min(multiprocessors, tiles * Thread::ITEMS_PER_TILE);
  return launch(expert_product<INPUTS, OUTPUTS, ACTIVATED>, {dim3(blocks), PRODUCT_THREADS, BYTES}, stream, product);
}

// `plan` has room for `tiles` tiles. `codes` and `scales` serve both products, one after the other.
extern "C" int experts(const __nv_bfloat16* x, int64_t stride, const int* chosen, const float* weights,
                       const Strip* up_strips, const float4* up_factors, const Strip* down_strips,
                       const float4* down_factors, float limit, int64_t rows, int64_t top_k, int64_t first_expert,
                       int64_t experts, int64_t tiles, int64_t multiprocessors, Plan* plan, uint8_t* codes,
                       __nv_bfloat162* scales, __nv_bfloat162* inner, __nv_bfloat162* out, cudaStream_t stream) {
  const Routing routing{chosen, int(rows * top_k), int(top_k), int(first_expert), int(experts)};
  const Quantized quantized{codes, scales};
  const Product up{{up_strips, up_factors}, plan, codes, scales, int(top_k), weights, limit, inner};
  const Product down{{down_strips, down_factors}, plan, codes, scales, 1, nullptr, 0, out};
  const Preview up_preview{up_strips, ceil_div(HIDDEN, STEP) * (2 * INNER / 32), UP_PREVIEW_SHARE};
  const Preview down_preview{down_strips, ceil_div(INNER, STEP) * (HIDDEN / 32), DOWN_PREVIEW_SHARE};
  const int planners = std::min(ceil_div(routing.routes, ROUTES_PER_PLANNER), MAX_PLANNERS);
  const LaunchConfig input_shape{dim3(planners + rows + multiprocessors), INPUT_THREADS, experts * sizeof(ExpertTally)};
  const LaunchConfig inner_shape{dim3(routing.routes + multiprocessors), INNER_THREADS};
  int status =
      launch(expert_inputs, input_shape, stream, x, stride, rows, routing, planners, plan, quantized, up_preview);
  if (!status) status = launch_product<HIDDEN, 2 * INNER, true>(up, tiles, multiprocessors, stream);
  if (!status)
    status = launch(expert_inner, inner_shape, stream, reinterpret_cast<__nv_bfloat16*>(inner), routing, quantized,
                    down_preview);
  if (!status) status = launch_product<INNER, HIDDEN, false>(down, tiles, multiprocessors, stream);
  return status;
}
