// The routed experts: plan, quantise into slots, fetch any arrivals, the up GEMM, quantise again, the down GEMM.
// Macros: HIDDEN and INNER are the model's widths, and TILE_ROUTES is the most routes in a tile. WARPS and
// PIPELINE_STAGES shape a GEMM's block (see experts_gemm.cuh).
#include <algorithm>

#include "experts_gemm.cuh"
#include "mma.cuh"

constexpr int INPUT_THREADS = 320;
constexpr int INNER_THREADS = 96;
constexpr int PLAN_THREADS = 1024;
constexpr int MANY_ROUTES = 8192;  // beyond it, starting a block for each takes longer than a rank's own routes do
constexpr int ROUTES_PER_PLANNER = 2560;
constexpr int MAX_PLANNERS = 64;
constexpr int COPIERS = 16, COPIER_THREADS = 1024;  // 256 KB in flight, which is 5 us of PCIe 5.0
constexpr int UP_PREFETCH_STRIPS = 4, DOWN_PREFETCH_STRIPS = 3;  // in all, about what memory delivers in 2 us

__host__ __device__ constexpr int padded(int width) { return round_up(width, STEP); }

// The start of each matrix that the first row chose. Spare blocks fetch it into L2, which keeps the memory busy
// while a GEMM waits for its inputs.
struct Prefetch {
  Matrices matrices;
  int strips_per_expert;
  int share;  // strips of each matrix for one block

  __device__ __forceinline__ void fetch(const Routing& routing, int block) const {
    const int first = block * share, count = min(share, strips_per_expert - first);
    for (int rank = threadIdx.x; rank < routing.top_k && count > 0; rank += blockDim.x) {
      const int expert = routing.expert_of(rank);
      if (routing.is_local(expert))
        tma_prefetch_l2(matrices[routing.place_of(expert)].strips + first, count * sizeof(Strip));
    }
  }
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
// for every value that stays a normal number. Within a step, the codes are put in the order in which the GEMM's
// lanes hold weights: input 32 * t + 8 * j + 4 * h + i goes to 32 * j + 16 * h + 4 * t + i.
//
// The row serves `count` routes from `first` on. In each warp, lane i's find_slot() gives the slot of the i-th.
template <int WIDTH, int THREADS, typename FindSlot>
__device__ __forceinline__ void quantize_row(const bf16* row, const Quantized& into, int first, int count,
                                             const float* weights, FindSlot find_slot) {
  constexpr int PASSES = ceil_div(padded(WIDTH) / 8, THREADS);
  uint4 values[PASSES];
  uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int chunk = i * THREADS + threadIdx.x;
    values[i] = chunk < WIDTH / 8 ? __ldcg(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
  }
  const float weight = weights && threadIdx.x < count ? __ldcg(weights + first + threadIdx.x) : 0.0f;
  const int own_slot = find_slot();
#pragma unroll
  for (const uint4& eight : values)
    for (const uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) peak = __vmaxu2(peak, pair & 0x7FFF7FFF);
  peak = block_max<THREADS>(max(peak << 16, peak & 0xFFFF0000));
  const uint32_t exponent = (__float_as_uint(fmaxf(__uint_as_float(peak), 1e-4f) * (1 / 448.f)) + 0x7FFFFF) >> 23;
  const float scale = peak < 0x7F800000 ? __uint_as_float(exponent << 23) : NAN;
  if (threadIdx.x < count && own_slot != NO_SLOT)
    into.routes[own_slot] = {int(first + threadIdx.x), __float2bfloat162_rn(scale), weight};
  const float multiplier = __uint_as_float((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int chunk = i * THREADS + threadIdx.x, t = threadIdx.x / 4 % 4, j = threadIdx.x % 4;
    const uint32_t low = bf16_to_e4m3(values[i].x, values[i].y, multiplier);
    const uint32_t high = bf16_to_e4m3(values[i].z, values[i].w, multiplier);
    const uint32_t other = __shfl_xor_sync(ALL_LANES, t % 2 ? low : high, 4);  // to write 8 adjacent bytes each
    const uint2 codes = t % 2 ? uint2{other, high} : uint2{low, other};
    uint8_t* step = into.codes + chunk / 16 * into.slots * STEP;
    for (int route = 0; route < count; ++route) {
      const int slot = __shfl_sync(ALL_LANES, own_slot, route);
      if (slot != NO_SLOT && chunk < padded(WIDTH) / 8)
        *reinterpret_cast<uint2*>(step + swizzled(slot, 32 * j + 16 * (t % 2) + 8 * (t / 2))) = codes;
    }
  }
}

// The first blocks plan, and the rest prefetch.
__global__ void __launch_bounds__(PLAN_THREADS)
    expert_plan(Routing routing, int planners, Plan* plan, int* slots, Prefetch up) {
  pdl_launch_dependents();
  pdl_wait();
  if (blockIdx.x < planners)
    make_plan(routing, blockIdx.x, planners, plan, slots);
  else
    up.fetch(routing, blockIdx.x - planners);
}

// The first blocks quantise a row each, and the rest prefetch. With few routes, this kernel also plans.
__global__ void __launch_bounds__(INPUT_THREADS)
    expert_inputs(const bf16* x, int64_t stride, int rows, const float* weights, Routing routing, Plan* plan,
                  int* slots, Quantized quantized, Prefetch up) {
  pdl_launch_dependents();
  pdl_wait();
  const int row = blockIdx.x, lane = threadIdx.x % 32, first = row * routing.top_k;
  if (row >= rows) return up.fetch(routing, row - rows);
  quantize_row<HIDDEN, INPUT_THREADS>(x + row * stride, quantized, first, routing.top_k, weights, [&] {
    if (routing.routes > MAX_SHORT_ROUTES) return lane < routing.top_k ? __ldcg(slots + first + lane) : NO_SLOT;
    const bool plans = row == 0 && threadIdx.x < 32;
    const int slot = make_short_plan(routing, plans ? plan : nullptr);
    if (plans && lane < routing.routes) slots[lane] = slot;
    return __shfl_sync(ALL_LANES, slot, first + lane);
  });
}

// The first blocks quantise SPAN routes each, and the rest prefetch. The up GEMM has waited before releasing this
// kernel, so the plan is complete. A route whose expert is elsewhere is never read or written.
template <int SPAN>
__global__ void __launch_bounds__(INNER_THREADS)
    expert_inner(const bf16* inner, Routing routing, const int* slots, Quantized quantized, Prefetch down) {
  pdl_launch_dependents();
  const int first = blockIdx.x * SPAN, own = first + threadIdx.x % SPAN;
  if (first >= routing.routes) return down.fetch(routing, (first - routing.routes) / SPAN);
  const int own_slot = own < routing.routes ? __ldcg(slots + own) : NO_SLOT;
  pdl_wait();
#pragma unroll 1
  for (int i = 0; i < SPAN; ++i) {
    const int slot = __shfl_sync(ALL_LANES, own_slot, i), route = first + i;
    if (slot == NO_SLOT) continue;
    const bf16* row = inner + int64_t(route) * INNER;
    quantize_row<INNER, INNER_THREADS>(row, quantized, route, 1, nullptr, [&] { return slot; });
    if (SPAN > 1) __syncthreads();
  }
}

template <typename T>
__device__ __forceinline__ void copy_by_grid(T* to, const T* from, int count) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count * sizeof(T) / 16; i += gridDim.x * blockDim.x)
    reinterpret_cast<uint4*>(to)[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
}

template <typename Thread>
__device__ __forceinline__ void fetch_matrix(const Gemm& gemm, const Tile& tile) {
  const Matrix to = gemm.matrices[tile.expert], from = gemm.records[tile.record];
  copy_by_grid(to.strips, from.strips, Thread::STEPS * Thread::STRIPS);
  copy_by_grid(to.factors, from.factors, Thread::STRIPS);
}

// Fetches the arriving experts that the GEMMs will not.
__global__ void __launch_bounds__(COPIER_THREADS) expert_arrivals(Gemm up, Gemm down) {
  pdl_launch_dependents();
  pdl_wait();
  for (int index = 0, count = up.plan->tile_count; index < count; ++index) {
    const Tile tile = up.plan->tiles[index];
    if (tile.record == NOWHERE || tile.streams_in()) continue;
    fetch_matrix<GemmThread<HIDDEN, 2 * INNER, true>>(up, tile);
    fetch_matrix<GemmThread<INNER, HIDDEN, false>>(down, tile);
  }
}

template <int INPUTS, int OUTPUTS, bool ACTIVATED>
int launch_gemm(const Gemm& gemm, int tiles, int multiprocessors, cudaStream_t stream) {
  using Thread = GemmThread<INPUTS, OUTPUTS, ACTIVATED>;
  constexpr size_t BYTES = std::max(sizeof(typename Thread::Shared), EXCLUSIVE_SHARED_BYTES);
  static_assert(BYTES <= 227 * 1024);
  const int blocks = std::min(multiprocessors, tiles * Thread::ITEMS_PER_TILE);
  return launch(expert_gemm<INPUTS, OUTPUTS, ACTIVATED>, {dim3(blocks), GEMM_THREADS, BYTES}, stream, gemm);
}

struct ExpertsArgs {
  Strided<const bf16, 2> x;
  Unaligned<const int, 1> chosen;  // [routes]
  Unaligned<const float, 1> weights;
  Optional<Unaligned<const int, 1>> places;
  Contiguous<uint8_t, 4> up_strips;
  Contiguous<float, 5> up_factors;
  Contiguous<uint8_t, 4> down_strips;
  Contiguous<float, 5> down_factors;
  Optional<Unaligned<const int, 2>> copies;  // this and the next four are `Arrivals`, with each record's part flat
  Optional<Strided<uint8_t, 2>> recorded_up_strips;
  Optional<Strided<float, 2>> recorded_up_factors;
  Optional<Strided<uint8_t, 2>> recorded_down_strips;
  Optional<Strided<float, 2>> recorded_down_factors;
  Contiguous<int, 1> plan;       // with room for `tiles` tiles
  Contiguous<int, 1> slots;      // [routes]
  Contiguous<uint8_t, 3> codes;  // these two are `Quantized`, for one GEMM and then the other
  Contiguous<int, 2> routes;
  Contiguous<bf16, 2> inner;
  Contiguous<bf16, 3> out;
  int64_t first_expert;
  int64_t tiles;
  int64_t multiprocessors;
  float limit;
};

extern "C" int experts(const ExpertsArgs& a, cudaStream_t stream) {
  const int rows = a.out.size[0], top_k = a.out.size[1];
  const int experts = a.places.data ? a.places.size[0] : a.up_strips.size[0];
  const Routing routing{a.chosen.data, rows * top_k,  top_k,         int(a.first_expert),
                        experts,       a.places.data, a.copies.data, int(a.copies.size[1])};
  const Quantized quantized{a.codes.data, a.routes.as<Route>(), a.codes.size[1]};
  Plan* plan = a.plan.as<Plan>();
  int* slots = a.slots.data;
  const Gemm up{Matrices::of(a.up_strips, a.up_factors), Matrices::of(a.recorded_up_strips, a.recorded_up_factors),
                plan, quantized, a.limit, a.inner.as<__nv_bfloat162>()};
  const Gemm down{Matrices::of(a.down_strips, a.down_factors),
                  Matrices::of(a.recorded_down_strips, a.recorded_down_factors),
                  plan, quantized, 0, a.out.as<__nv_bfloat162>()};
  const Prefetch up_prefetch{up.matrices, ceil_div(HIDDEN, STEP) * (2 * INNER / 32), UP_PREFETCH_STRIPS};
  const Prefetch down_prefetch{down.matrices, ceil_div(INNER, STEP) * (HIDDEN / 32), DOWN_PREFETCH_STRIPS};
  const int planners = std::min(ceil_div(routing.routes, ROUTES_PER_PLANNER), MAX_PLANNERS);
  const bool short_plan = routing.routes <= MAX_SHORT_ROUTES;
  const bool many = routing.routes > MANY_ROUTES;
  const LaunchConfig planning{dim3(planners + a.multiprocessors), dim3(many ? PLAN_THREADS : INPUT_THREADS),
                              experts * sizeof(ExpertCount)};
  const LaunchConfig inputs{dim3(short_plan ? rows + a.multiprocessors : rows), INPUT_THREADS};
  const LaunchConfig inner{dim3(ceil_div(routing.routes, many ? 8 : 1) + a.multiprocessors), INNER_THREADS};
  int status = 0;
  if (!short_plan) status = launch(expert_plan, planning, stream, routing, planners, plan, slots, up_prefetch);
  if (!status)
    status = launch(expert_inputs, inputs, stream, a.x.data, a.x.stride[0], rows, a.weights.data, routing, plan,
                    slots, quantized, up_prefetch);
  if (!status && a.copies.data && (WIDE || routing.routes > TILE_ROUTES))  // otherwise every arrival streams in
    status = launch(expert_arrivals, {COPIERS, COPIER_THREADS}, stream, up, down);
  if (!status) status = launch_gemm<HIDDEN, 2 * INNER, true>(up, a.tiles, a.multiprocessors, stream);
  if (!status)
    status = launch(many ? expert_inner<8> : expert_inner<1>, inner, stream, a.inner.data, routing, slots, quantized,
                    down_prefetch);
  if (!status) status = launch_gemm<INNER, HIDDEN, false>(down, a.tiles, a.multiprocessors, stream);
  return status;
}
