// The product of every tile of routes with its expert's matrix. Weights are wgmma's A operand and routes are its N.
//
// A block works through items, each one tile times WARPS strips. One thread streams the weights into a ring of
// stages, a few warps gather the routes' inputs into it, and each of the other warps multiplies one strip.
#pragma once
#include <cuda_bf16.h>

#include "experts_plan.cuh"
#include "experts_weights.cuh"
#include "launch.cuh"

constexpr int GATHERERS = WIDE ? 96 : 32;
constexpr int PRODUCT_THREADS = 32 * WARPS + 32 + GATHERERS;

struct Product {
  Matrices matrices;
  const Plan* plan;
  const uint8_t* codes;          // e4m3 [sources][steps * STEP]
  const __nv_bfloat162* scales;  // [sources], each twice
  int routes_per_source;         // only the activated product has these three
  const float* weights;          // [routes]
  float limit;
  __nv_bfloat162* out;  // [routes][outputs], or half as wide when activated
};

// What turns an item's sums into outputs.
struct Notes {
  Tile tile;
  float4 factors[WARPS][8];
  __nv_bfloat162 scales[TILE_ROUTES];
  float weights[TILE_ROUTES];
};

// Unlike fminf, this keeps NaN.
__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float activate(float gate, float value, float limit) {
  gate = at_most(gate, limit);
  float decay, sigmoid;  // the intrinsics would spend as much again on subnormal numbers
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + decay));
  return gate * sigmoid * -at_most(-at_most(value, limit), limit);
}

// The compiler does not see this as a write, so it is free to work on several routes at once.
__device__ __forceinline__ void store_pair(__nv_bfloat162* to, __nv_bfloat162 pair) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(reinterpret_cast<const uint32_t&>(pair)));
}

// Read anew at each call. Addresses derived from it would otherwise be kept in registers that the sums need.
__device__ __forceinline__ unsigned fresh_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

template <int INPUTS, int OUTPUTS, bool ACTIVATED>
struct ProductThread {
  static constexpr int STEPS = ceil_div(INPUTS, STEP);
  static constexpr int STRIPS = OUTPUTS / 32;
  static constexpr int ITEMS_PER_TILE = ceil_div(STRIPS, WARPS);
  // The producers run at most RING_STAGES steps ahead, so they never reach notes that are still in use.
  static constexpr int NOTES = 1 + ceil_div(RING_STAGES, STEPS);

  struct Shared {
    alignas(1024) uint8_t inputs[RING_STAGES][TILE_ROUTES * STEP];
    Strip strips[RING_STAGES][WARPS];
    Notes notes[NOTES];
    alignas(16) unsigned sources[TILE_ROUTES];  // of the item being gathered
    unsigned routes[TILE_ROUTES];
    Mbarrier full[RING_STAGES];
    Mbarrier empty[RING_STAGES];
  };

  const Product& product;
  Shared& shared;
  PipelineState<RING_STAGES> ring = {};

  // Calls visit(tile, first strip, notes) for this block's items.
  template <typename Visit>
  __device__ __forceinline__ void for_each_item(Visit visit) {
    const int items = __ldcg(&product.plan->tile_count) * ITEMS_PER_TILE;
    PipelineState<NOTES> notes;
    for (int item = blockIdx.x; item < items; item += gridDim.x, notes.advance())
      visit(product.plan->tiles[item / ITEMS_PER_TILE], item % ITEMS_PER_TILE * WARPS, shared.notes[notes.stage]);
  }

  __device__ __forceinline__ void stream_weights() {
    for_each_item([&](const Tile& tile, int first_strip, Notes& notes) {
      const int64_t expert = __ldcg(&tile.expert);
      const bool alone = __ldcg(&tile.alone);
      const int strips = min(WARPS, STRIPS - first_strip);
      const int bytes = strips * sizeof(Strip), factor_bytes = strips * sizeof(notes.factors[0]);
      const Strip* from = product.matrices.strips + expert * STEPS * STRIPS + first_strip;
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, from += STRIPS, ring.advance()) {
        Mbarrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_expect_tx(step == 0 ? bytes + factor_bytes + sizeof(Tile) : bytes);
        if (alone)
          tma_load_evict_first(shared.strips[ring.stage], from, bytes, full);
        else
          tma_load(shared.strips[ring.stage], from, bytes, full);
        if (step == 0) {
          tma_load(&notes.tile, &tile, sizeof(Tile), full);
          tma_load(notes.factors, product.matrices.factors + (expert * STRIPS + first_strip) * 8, factor_bytes, full);
        }
      }
    });
  }

  // Eight threads copy four rows at a time. Rows past `count` keep old bytes, whose sums are never stored.
  __device__ __forceinline__ void gather_step(const uint8_t* codes, int count, unsigned thread) {
    const int first_row = thread / 8 * 4, byte = thread % 8 * 16;
#pragma unroll
    for (int skipped = 0; skipped < TILE_ROUTES; skipped += GATHERERS / 2) {
      if (first_row + skipped >= count) break;
      const uint4 four = *reinterpret_cast<const uint4*>(&shared.sources[first_row + skipped]);
      const uint64_t sources[4] = {four.x, four.y, four.z, four.w};
      uint8_t* rows = shared.inputs[ring.stage] + skipped * STEP;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first_row + skipped + i < count)
          cp_async<16>(rows + swizzled(first_row + i, byte), codes + byte + sources[i] * (STEPS * STEP));
    }
  }

  __device__ __forceinline__ void gather_inputs(unsigned thread) {
    for_each_item([&](const Tile& tile, int, Notes& notes) {
      const int count = __ldcg(&tile.count);
      named_barrier_sync(1, GATHERERS);
      for (int row = thread; row < TILE_ROUTES; row += GATHERERS) {
        const unsigned route = shared.routes[row] = __ldcg(&tile.routes[row]);
        shared.sources[row] = ACTIVATED ? route / product.routes_per_source : route;
      }
      named_barrier_sync(1, GATHERERS);
      pdl_wait();
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, ring.advance()) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        gather_step(product.codes + step * STEP, count, thread);
#pragma unroll 1
        for (int row = thread; step == 0 && row < count; row += GATHERERS) {
          cp_async<4>(&notes.scales[row], product.scales + shared.sources[row]);
          if (ACTIVATED) cp_async<4>(&notes.weights[row], product.weights + shared.routes[row]);
        }
        cp_async_arrive(shared.full[ring.stage]);
      }
    });
    pdl_wait();  // also without items, or the next kernel could overtake them
    cp_async_wait_all();
  }

  __device__ __forceinline__ void await_stage() {
    shared.full[ring.stage].wait(ring.parity);
    fence_async_proxy();
  }

  // Each group of products runs while the next group's weights are widened. None runs across the loop's end: the
  // compiler would reserve its registers throughout the kernel, for each N, and then run the products one by one.
  template <int N>
  __device__ __forceinline__ void accumulate(float (&sums)[2][N / 2], int warp, int lane) {
    constexpr int GROUP = N <= 32 ? 4 : 2;  // as many as the registers allow
    Widener<GROUP> widener;
    widener.advance(0, shared.strips[ring.stage][warp], lane);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      const int stage = ring.stage;
      const uint64_t inputs = smem_descriptor(shared.inputs[stage]);
      ring.advance();
#pragma unroll
      for (int first = 0; first < 8; first += GROUP) {
        wgmma_fence();
#pragma unroll
        for (int i = first; i < first + GROUP; ++i)
          wgmma_from_registers(sums[i / 4], widener.operands[i - first], inputs + i % 4 * 2);
        wgmma_commit();
        if (first > 0) wgmma_wait<1>();
        if (first + GROUP < 8) widener.advance(first + GROUP, shared.strips[stage][warp], lane);
      }
      if (step + 1 < STEPS) await_stage();
      widener.advance(0, shared.strips[ring.stage][warp], lane);  // after the last step, nothing uses the result
      wgmma_wait(sums[0]);
      wgmma_wait(sums[1]);
      if (lane == 0) shared.empty[stage].arrive();
    }
  }

  template <int N>
  __device__ __forceinline__ void store(const float (&sums)[2][N / 2], const Notes& notes, int count, int strip) {
    const unsigned lane = fresh_lane();
    const float4 four = notes.factors[unsigned(strip) % WARPS][lane / 4];
    const __nv_bfloat162 factors[2] = {__floats2bfloat162_rn(four.x, four.y), __floats2bfloat162_rn(four.z, four.w)};
    __nv_bfloat162* columns = product.out + strip * 8 + lane / 4;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int row = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
      __nv_bfloat162 pairs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)  // factors and scales are powers of two, so they may follow the rounding
        pairs[half] = __floats2bfloat162_rn(sums[half][at], sums[half][at + 2]) * factors[half] * notes.scales[row];
      if (ACTIVATED) {
        const float2 gate = __bfloat1622float2(pairs[0]), value = __bfloat1622float2(pairs[1]);
        pairs[0] = __floats2bfloat162_rn(notes.weights[row] * activate(gate.x, value.x, product.limit),
                                         notes.weights[row] * activate(gate.y, value.y, product.limit));
      }
      __nv_bfloat162* to = columns + int64_t(notes.tile.routes[row]) * (OUTPUTS / (ACTIVATED ? 4 : 2));
      if (i < (N - GRANULE) / 4 || row < count) {
        store_pair(to, pairs[0]);
        if (!ACTIVATED) store_pair(to + OUTPUTS / 4, pairs[1]);
      }
    }
  }

  // Runs the narrowest product that holds `count` routes.
  template <int N = TILE_ROUTES>
  __device__ __forceinline__ void multiply_item(const Notes& notes, int count, int strip, int warp) {
    if constexpr (N > GRANULE)
      if (count <= N - GRANULE) return multiply_item<N - GRANULE>(notes, count, strip, warp);
    float sums[2][N / 2] = {};
    accumulate<N>(sums, warp, fresh_lane());
    if (STRIPS % WARPS == 0 || strip < STRIPS) store<N>(sums, notes, count, strip);
  }

  __device__ __forceinline__ void multiply(int warp) {
    for_each_item([&](const Tile&, int first_strip, const Notes& notes) {
      await_stage();
      multiply_item(notes, __shfl_sync(ALL_LANES, notes.tile.count, 0), first_strip + warp, warp);
    });
  }
};

// The activated product releases its successor only after waiting. So the plan is complete before the other one
// starts, and that one can stream weights while its inputs are still being made.
template <int INPUTS, int OUTPUTS, bool ACTIVATED>
__global__ void __launch_bounds__(PRODUCT_THREADS, 1) expert_product(const __grid_constant__ Product product) {
  using Thread = ProductThread<INPUTS, OUTPUTS, ACTIVATED>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Thread thread{product, *reinterpret_cast<typename Thread::Shared*>(memory)};
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (threadIdx.x < RING_STAGES) {
    thread.shared.full[threadIdx.x].init(GATHERERS + 1);
    thread.shared.empty[threadIdx.x].init(WARPS);
    fence_barrier_init();
  }
  __syncthreads();
  if (ACTIVATED)
    pdl_wait();
  else
    pdl_launch_dependents();
  if (warp < WARPS) {
    if constexpr (WIDE) setmaxnreg_inc<232>();
    thread.multiply(warp);
  } else {
    if constexpr (WIDE) setmaxnreg_dec<40>();
    if (warp > WARPS) {
      thread.gather_inputs(threadIdx.x - 32 * (WARPS + 1));
    } else if (threadIdx.x % 32 == 0) {
      thread.stream_weights();
      if (ACTIVATED) pdl_launch_dependents();  // now, so that its preview fills the pause between the products
    }
  }
}
