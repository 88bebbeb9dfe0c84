// The GEMM of every tile of routes with its expert's matrix. Weights are wgmma's A operand and routes are its N.
//
// A block works through items, each one tile times WARPS strips. One thread streams the weights into a
// pipeline, another the routes' inputs, and each of WARPS warps multiplies one strip.
//
// A tile's expert may still be in host memory. Its weights are then streamed from there, and the warps store
// them in their place as they pass. So the link stays busy from the first GEMM's start to the second one's end.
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
  Matrices matrices, records;
  Plan* plan;
  Quantized inputs;
  float limit;
  __nv_bfloat162* out;  // [routes][outputs], or half as wide when activated
};

// One tile times WARPS strips, with what turns its sums into outputs.
struct Item {
  Tile tile;  // has no routes if the work is over
  int first_strip;
  Mbarrier announced;  // those two are set
  Factors factors[WARPS];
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
  static constexpr int STAGES = PIPELINE_STAGES;
  // The producers run at most STAGES steps ahead, so they never reach an item that is still in use.
  static constexpr int ITEMS = 1 + ceil_div(STAGES, STEPS);

  struct Shared {
    alignas(1024) uint8_t inputs[STAGES][TILE_ROUTES * STEP];
    Strip strips[STAGES][WARPS];
    Item items[ITEMS];
    Mbarrier full[STAGES], empty[STAGES];
  };

  const Gemm& gemm;
  Shared& shared;
  PipelineState<STAGES> pipe = {};

  // Wide items differ in cost, so blocks claim them as they go. That also keeps those that share an operand in step.
  __device__ __forceinline__ int item_after(int index) {
    return gridDim.x + (WIDE ? atomicAdd(&gemm.plan->claims[ACTIVATED], 1) : index);
  }

  // Also chooses the block's items, and announces them to the other warps.
  __device__ __forceinline__ void stream_weights() {
    const int count = __ldcg(&gemm.plan->tile_count) * ITEMS_PER_TILE;
    PipelineState<ITEMS> slot;
    for (int index = blockIdx.x;; index = item_after(index), slot.advance()) {
      // The first load does not wait for the count: the plan has room for every block's first item.
      int4 fields = {};
      if (index == blockIdx.x || index < count)
        fields = __ldcg(reinterpret_cast<const int4*>(gemm.plan->tiles + index / ITEMS_PER_TILE));
      Tile tile;
      memcpy(&tile, &fields, sizeof(tile));
      if (index >= count) tile.count = 0;
      const int first_strip = index % ITEMS_PER_TILE * WARPS;
      Item& item = shared.items[slot.stage];
      shared.empty[pipe.stage].wait(pipe.parity ^ 1);
      item.tile = tile, item.first_strip = first_strip;
      item.announced.arrive();
      if (tile.count == 0) return;
      const int strips = min(WARPS, STRIPS - first_strip);
      const int bytes = strips * sizeof(Strip), factor_bytes = strips * sizeof(Factors);
      const Matrix matrix = tile.streams_in() ? gemm.records[tile.record] : gemm.matrices[tile.expert];
      const Strip* from = matrix.strips + first_strip;
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, from += STRIPS, pipe.advance()) {
        Mbarrier& full = shared.full[pipe.stage];
        shared.empty[pipe.stage].wait(pipe.parity ^ 1);
        full.arrive_expect_tx(step == 0 ? bytes + factor_bytes : bytes);
        if (tile.alone)
          tma_load_evict_first(shared.strips[pipe.stage], from, bytes, full);
        else
          tma_load(shared.strips[pipe.stage], from, bytes, full);
        if (step == 0) tma_load(item.factors, matrix.factors + first_strip, factor_bytes, full);
      }
    }
  }

  // Calls visit(item) for each one that is announced.
  template <typename Visit>
  __device__ __forceinline__ void for_each_item(Visit visit) {
    for (PipelineState<ITEMS> slot;; slot.advance()) {
      Item& item = shared.items[slot.stage];
      item.announced.wait(slot.parity);
      if (!visit(item)) return;
    }
  }

  __device__ __forceinline__ void stream_inputs() {
    pdl_wait();
    for_each_item([&](Item& item) {
      const int count = item.tile.count, bytes = count * STEP, route_bytes = count * sizeof(Route);
      if (count == 0) return false;
      const int64_t slot = item.tile.first_slot;
      const uint8_t* from = gemm.inputs.codes + slot * STEP;
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, from += gemm.inputs.slots * STEP, pipe.advance()) {
        Mbarrier& full = shared.full[pipe.stage];
        shared.empty[pipe.stage].wait(pipe.parity ^ 1);
        full.arrive_expect_tx(step == 0 ? bytes + route_bytes : bytes);
        tma_load(shared.inputs[pipe.stage], from, bytes, full);  // later rows keep old bytes, whose sums go unused
        if (step == 0) tma_load(item.routes, gemm.inputs.routes + slot, route_bytes, full);
      }
      return true;
    });
  }

  // Stores a warp's strip of an arriving expert in its place, and waits until the stage may be filled again.
  // A full stage has its inputs, so the earlier kernels have ended.
  __device__ __forceinline__ void keep_strip(const Item& item, int step, int stage, int warp) {
    const Matrix place = gemm.matrices[item.tile.expert];
    const int strip = item.first_strip + warp;
    if (strip >= STRIPS) return;
    tma_store(place.strips + step * STRIPS + strip, &shared.strips[stage][warp], sizeof(Strip));
    if (step == 0) tma_store(place.factors + strip, item.factors[warp], sizeof(Factors));
    tma_store_commit();
    step + 1 < STEPS ? tma_store_wait_read() : tma_store_wait();
  }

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

  // The tensor cores truncate FP8 sums to about 14 bits, so each step's are promoted to float32. With two steps to
  // a sum, terms that agree in sign would lose over 2^-9. A wide tile has registers for the partial sums of one half
  // at a time; while one warpgroup promotes, the other multiplies.
  //
  // Each group of MMAs runs while the next group's weights are dequantised. None runs across the loop's end: the
  // compiler would reserve its registers throughout the kernel, for each N, and then run the MMAs one by one.
  template <int N>
  __device__ __forceinline__ void accumulate(float (&sums)[2][N / 2], const Item& item, int warp, int lane) {
    constexpr int GROUP = N <= 32 ? 4 : 2;  // as many as the registers allow
    constexpr bool BY_HALVES = N > 80;
    const int zero = BY_HALVES ? gridDim.y - 1 : 0;  // if ptxas knew it, it would give each half an array of its own
    const bool keeps = item.tile.streams_in();
    float by_turns[N / 2] = {};
    Dequantizer<GROUP> weights;
    shared.full[pipe.stage].wait(pipe.parity);
    weights.take(Blocks(shared.strips[pipe.stage][warp], 0, lane));
    Blocks ahead(shared.strips[pipe.stage][warp], 1, lane);  // wide tiles load a half earlier than they need it
    weights.make_operands(0);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      const int stage = pipe.stage;
      const uint64_t inputs = smem_descriptor(shared.inputs[stage]);
      float partials[2][N / 2];
      pipe.advance();
#pragma unroll
      for (int first = 0; first < 8; first += GROUP) {
        const int half = first / 4, next = (first + GROUP) % 4;
        float (&partial)[N / 2] = BY_HALVES ? by_turns : partials[half];
        if (!BY_HALVES && first % 4 == 0) leave_undefined(partial);
        wgmma_fence();
#pragma unroll
        for (int i = first % 4; i < first % 4 + GROUP; ++i)
          wgmma_from_registers(partial, weights.operands[i % GROUP], inputs + i * 2, i > 0 ? 1 : zero);
        wgmma_commit();
        if (next == 0) {  // after the last step, nothing uses what this loads
          if (half == !WIDE && step + 1 < STEPS) shared.full[pipe.stage].wait(pipe.parity);
          const Blocks loaded(shared.strips[WIDE || half ? pipe.stage : stage][warp], WIDE ? half : !half, lane);
          weights.take(WIDE ? ahead : loaded);
          ahead = loaded;
        }
        if (first > 0) wgmma_wait<1>();
        weights.make_operands(next);
        if (BY_HALVES && first + GROUP == 4) promote(sums[0], by_turns);
      }
      wgmma_wait<0>();
      if (keeps) {
        if (lane == 0) keep_strip(item, step, stage, warp);
        __syncwarp();
      }
      if (lane == 0) shared.empty[stage].arrive();
      if (!BY_HALVES) promote(sums[0], partials[0]);
      promote(sums[1], BY_HALVES ? by_turns : partials[1]);
    }
  }

  template <int N>
  __device__ __forceinline__ void store(const float (&sums)[2][N / 2], const Item& item, int count, int warp) {
    const unsigned lane = fresh_lane();
    const float4 four = item.factors[warp][lane / 4];
    const __nv_bfloat162 factors[2] = {__floats2bfloat162_rn(four.x, four.y), __floats2bfloat162_rn(four.z, four.w)};
    __nv_bfloat162* columns = gemm.out + (item.first_strip + warp) * 8 + lane / 4;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int row = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
      const Route route = item.routes[row];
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
  __device__ __forceinline__ void multiply_item(const Item& item, int count, int warp) {
    if constexpr (N > GRANULE)
      if (count <= N - GRANULE) return multiply_item<N - GRANULE>(item, count, warp);
    float sums[2][N / 2] = {};
    accumulate<N>(sums, item, warp, fresh_lane());
    if (STRIPS % WARPS == 0 || item.first_strip + warp < STRIPS) store<N>(sums, item, count, warp);
  }

  __device__ __forceinline__ void multiply(int warp) {
    for_each_item([&](const Item& item) {
      const int count = __shfl_sync(ALL_LANES, item.tile.count, 0);
      if (count == 0) return false;
      multiply_item(item, count, warp);
      return true;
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
  if (threadIdx.x < Thread::ITEMS) thread.shared.items[threadIdx.x].announced.init(1);
  if (threadIdx.x < Thread::STAGES) {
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
    if constexpr (WIDE) setmaxnreg_inc<240>();
    thread.multiply(warp);
  } else {
    if constexpr (WIDE) setmaxnreg_dec<24>();
    if (threadIdx.x == 32 * (WARPS + 1)) {
      thread.stream_inputs();
    } else if (threadIdx.x == 32 * WARPS) {
      thread.stream_weights();
      if (ACTIVATED) pdl_launch_dependents();  // now, so that its prefetch fills the pause between the GEMMs
    }
  }
}
