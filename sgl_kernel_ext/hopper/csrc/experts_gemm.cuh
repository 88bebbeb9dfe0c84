// The GEMM of every tile of routes with its expert's matrix. Weights are wgmma's A operand and routes are its N.
//
// A block works through items, each one tile times WARPS strips. One thread streams the weights into a
// pipeline, another the routes' inputs, and each of WARPS warps multiplies one strip.
#pragma once
#include <cuda_bf16.h>

#include "experts_plan.cuh"
#include "experts_weights.cuh"
#include "launch.cuh"

constexpr int GEMM_THREADS = 32 * WARPS + (WIDE ? 128 : 64);  // only a whole warpgroup can give up registers

struct alignas(16) Route {
  int index;
  __nv_bfloat162 scale;  // of its input, twice
  float weight;
};

// The rows that a GEMM reads.
struct Quantized {
  uint8_t* codes;  // e4m3 [steps][slots][STEP], swizzled
  Route* routes;   // [slots]
  int64_t slots;
};

struct Gemm {
  Matrices matrices;
  const Plan* plan;
  Quantized inputs;
  float limit;
  __nv_bfloat162* out;  // [routes][outputs], or half as wide when activated
};

// What turns an item's sums into outputs.
struct Epilogue {
  Tile tile;
  float4 factors[WARPS][8];
  Route routes[TILE_ROUTES];
};

// Unlike fminf, this keeps NaN.
__device__ __forceinline__ float min_keeping_nan(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float activate(float gate, float value, float limit) {
  gate = min_keeping_nan(gate, limit);
  float decay, sigmoid;  // the intrinsics would spend as much again on subnormal numbers
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + decay));
  return gate * sigmoid * -min_keeping_nan(-min_keeping_nan(value, limit), limit);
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
struct GemmThread {
  static constexpr int STEPS = ceil_div(INPUTS, STEP);
  static constexpr int STRIPS = OUTPUTS / 32;
  static constexpr int ITEMS_PER_TILE = ceil_div(STRIPS, WARPS);
  // The producers run at most PIPELINE_STAGES steps ahead, so they never reach an epilogue that is still in use.
  static constexpr int EPILOGUES = 1 + ceil_div(PIPELINE_STAGES, STEPS);

  struct Shared {
    alignas(1024) uint8_t inputs[PIPELINE_STAGES][TILE_ROUTES * STEP];
    Strip strips[PIPELINE_STAGES][WARPS];
    Epilogue epilogues[EPILOGUES];
    Mbarrier full[PIPELINE_STAGES];
    Mbarrier empty[PIPELINE_STAGES];
  };

  const Gemm& gemm;
  Shared& shared;
  PipelineState<PIPELINE_STAGES> pipe = {};

  // Calls visit(tile, first strip, epilogue) for this block's items.
  template <typename Visit>
  __device__ __forceinline__ void for_each_item(Visit visit) {
    const int items = __ldcg(&gemm.plan->tile_count) * ITEMS_PER_TILE;
    PipelineState<EPILOGUES> slot;
    for (int item = blockIdx.x; item < items; item += gridDim.x, slot.advance())
      visit(gemm.plan->tiles[item / ITEMS_PER_TILE], item % ITEMS_PER_TILE * WARPS, shared.epilogues[slot.stage]);
  }

  __device__ __forceinline__ void stream_weights() {
    for_each_item([&](const Tile& tile, int first_strip, Epilogue& epilogue) {
      const int64_t expert = __ldcg(&tile.expert);
      const bool alone = __ldcg(&tile.alone);
      const int strips = min(WARPS, STRIPS - first_strip);
      const int bytes = strips * sizeof(Strip), factor_bytes = strips * sizeof(epilogue.factors[0]);
      const Strip* from = gemm.matrices.strips + expert * STEPS * STRIPS + first_strip;
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, from += STRIPS, pipe.advance()) {
        Mbarrier& full = shared.full[pipe.stage];
        shared.empty[pipe.stage].wait(pipe.parity ^ 1);
        full.arrive_expect_tx(step == 0 ? bytes + factor_bytes + sizeof(Tile) : bytes);
        if (alone)
          tma_load_evict_first(shared.strips[pipe.stage], from, bytes, full);
        else
          tma_load(shared.strips[pipe.stage], from, bytes, full);
        if (step == 0) {
          tma_load(&epilogue.tile, &tile, sizeof(Tile), full);
          tma_load(epilogue.factors, gemm.matrices.factors + (expert * STRIPS + first_strip) * 8, factor_bytes, full);
        }
      }
    });
  }

  __device__ __forceinline__ void stream_inputs() {
    for_each_item([&](const Tile& tile, int, Epilogue& epilogue) {
      const int count = __ldcg(&tile.count), bytes = count * STEP, route_bytes = count * sizeof(Route);
      const int64_t slot = __ldcg(&tile.first_slot);
      const uint8_t* from = gemm.inputs.codes + slot * STEP;
      pdl_wait();
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, from += gemm.inputs.slots * STEP, pipe.advance()) {
        Mbarrier& full = shared.full[pipe.stage];
        shared.empty[pipe.stage].wait(pipe.parity ^ 1);
        full.arrive_expect_tx(step == 0 ? bytes + route_bytes : bytes);
        tma_load(shared.inputs[pipe.stage], from, bytes, full);  // later rows keep old bytes, whose sums go unused
        if (step == 0) tma_load(epilogue.routes, gemm.inputs.routes + slot, route_bytes, full);
      }
    });
    pdl_wait();  // also without items, or the next kernel could overtake them
  }

  __device__ __forceinline__ void await_stage() { shared.full[pipe.stage].wait(pipe.parity); }

  // Starts the registers' life here, at no cost.
  template <int COUNT>
  __device__ __forceinline__ static void leave_undefined(float (&partial)[COUNT]) {
#pragma unroll
    for (float& value : partial) asm volatile("" : "=f"(value));
  }

  template <int COUNT>
  __device__ __forceinline__ static void promote(float (&sums)[COUNT], float (&partial)[COUNT]) {
    wgmma_wait(partial);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] += partial[i];
  }

  // The tensor cores truncate FP8 sums to about 14 bits, so each step's are promoted to float32. A wide tile has
  // registers for the partial sums of one half at a time; while one warpgroup promotes, the other multiplies.
  //
  // Each group of MMAs runs while the next group's weights are dequantised. None runs across the loop's end: the
  // compiler would reserve its registers throughout the kernel, for each N, and then run the MMAs one by one.
  template <int N>
  __device__ __forceinline__ void accumulate(float (&sums)[2][N / 2], int warp, int lane) {
    constexpr int GROUP = N <= 32 ? 4 : 2;  // as many as the registers allow
    constexpr bool BY_HALVES = N > 80;
    Dequantizer<GROUP> dequantizer;
    dequantizer.advance(0, shared.strips[pipe.stage][warp], lane);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      const int stage = pipe.stage;
      float partials[2][N / 2];  // ptxas does not finish if the halves take turns with one array
      const uint64_t inputs = smem_descriptor(shared.inputs[stage]);
      pipe.advance();
#pragma unroll
      for (int first = 0; first < 8; first += GROUP) {
        if (first % 4 == 0) leave_undefined(partials[first / 4]);
        wgmma_fence();
#pragma unroll
        for (int i = first; i < first + GROUP; ++i)
          wgmma_from_registers(partials[i / 4], dequantizer.operands[i - first], inputs + i % 4 * 2, i % 4);
        wgmma_commit();
        if (first > 0) wgmma_wait<1>();
        if (first + GROUP < 8) dequantizer.advance(first + GROUP, shared.strips[stage][warp], lane);
        if (BY_HALVES && first + GROUP == 4) promote(sums[0], partials[0]);
      }
      if (step + 1 < STEPS) await_stage();
      dequantizer.advance(0, shared.strips[pipe.stage][warp], lane);  // after the last step, nothing uses the result
      wgmma_wait<0>();
      if (lane == 0) shared.empty[stage].arrive();
      if (!BY_HALVES) promote(sums[0], partials[0]);
      promote(sums[1], partials[1]);
    }
  }

  template <int N>
  __device__ __forceinline__ void store(const float (&sums)[2][N / 2], const Epilogue& epilogue, int count, int strip) {
    const unsigned lane = fresh_lane();
    const float4 four = epilogue.factors[unsigned(strip) % WARPS][lane / 4];
    const __nv_bfloat162 factors[2] = {__floats2bfloat162_rn(four.x, four.y), __floats2bfloat162_rn(four.z, four.w)};
    __nv_bfloat162* columns = gemm.out + strip * 8 + lane / 4;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int row = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
      const Route route = epilogue.routes[row];
      __nv_bfloat162 pairs[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)  // factors and scales are powers of two, so they may follow the rounding
        pairs[half] = __floats2bfloat162_rn(sums[half][at], sums[half][at + 2]) * factors[half] * route.scale;
      if (ACTIVATED) {
        const float2 gate = __bfloat1622float2(pairs[0]), value = __bfloat1622float2(pairs[1]);
        pairs[0] = __floats2bfloat162_rn(route.weight * activate(gate.x, value.x, gemm.limit),
                                         route.weight * activate(gate.y, value.y, gemm.limit));
      }
      __nv_bfloat162* to = columns + int64_t(route.index) * (OUTPUTS / (ACTIVATED ? 4 : 2));
      if (i < (N - GRANULE) / 4 || row < count) {
        store_pair(to, pairs[0]);
        if (!ACTIVATED) store_pair(to + OUTPUTS / 4, pairs[1]);
      }
    }
  }

  // Runs the narrowest MMA that holds `count` routes.
  template <int N = TILE_ROUTES>
  __device__ __forceinline__ void multiply_item(const Epilogue& epilogue, int count, int strip, int warp) {
    if constexpr (N > GRANULE)
      if (count <= N - GRANULE) return multiply_item<N - GRANULE>(epilogue, count, strip, warp);
    float sums[2][N / 2] = {};
    accumulate<N>(sums, warp, fresh_lane());
    if (STRIPS % WARPS == 0 || strip < STRIPS) store<N>(sums, epilogue, count, strip);
  }

  __device__ __forceinline__ void multiply(int warp) {
    for_each_item([&](const Tile&, int first_strip, const Epilogue& epilogue) {
      await_stage();
      multiply_item(epilogue, __shfl_sync(ALL_LANES, epilogue.tile.count, 0), first_strip + warp, warp);
    });
  }
};

// The activated GEMM releases its successor only after waiting. So the plan is complete before the other one
// starts, and that one can stream weights while its inputs are still being made.
template <int INPUTS, int OUTPUTS, bool ACTIVATED>
__global__ void __launch_bounds__(GEMM_THREADS, 1) expert_gemm(const __grid_constant__ Gemm gemm) {
  using Thread = GemmThread<INPUTS, OUTPUTS, ACTIVATED>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Thread thread{gemm, *reinterpret_cast<typename Thread::Shared*>(memory)};
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (threadIdx.x < PIPELINE_STAGES) {
    thread.shared.full[threadIdx.x].init(2);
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
    if (threadIdx.x == 32 * (WARPS + 1)) {
      thread.stream_inputs();
    } else if (threadIdx.x == 32 * WARPS) {
      thread.stream_weights();
      if (ACTIVATED) pdl_launch_dependents();  // now, so that its prefetch fills the pause between the GEMMs
    }
  }
}
