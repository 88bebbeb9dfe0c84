// The FP8 GEMM for many rows, which is bound by the tensor cores.
//
// Blocks stay resident, and linear_schedule.cuh gives them their work. The two blocks of a cluster take neighbouring
// tiles, and each fetches half of their common input for both.
#pragma once
#include <cuda.h>
#include <cudaTypedefs.h>

#include "linear_schedule.cuh"

namespace wide {

constexpr int CACHED_STEPS = 4;  // prefetched into L2 while the predecessors run
constexpr uint32_t MAX_POLLS = 1u << 28;  // about a minute

template <int ROWS>
struct Shared {
  static constexpr int STAGES = ROWS == 256 ? 4 : 6;

  uint8_t weights[STAGES][TILE_BYTES];
  uint8_t codes[STAGES][ROWS * CHUNK];
  uint8_t results[CONSUMER_WARPS][2][16 * 128];  // each warp's 16 rows, as two swizzled tiles of 64 outputs
  uint16_t scales[STAGES][ROWS];
  float4 weight_scales[STAGES];
  Share shares[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

// A share's first stage describes it, and holds what its anchors are made of in place of the scales. One without
// steps ends the work.
template <int ROWS>
__device__ __forceinline__ void produce(Shared<ROWS>& shared, const Gemm& p) {
  PipelineState<Shared<ROWS>::STAGES> pipe;
  bool running = false;
  Schedule<ROWS>(p).for_each_share(p.partials, [&](const Share& share) {
    const int group = share.tile / p.tiles_per_group, end = share.first_step + share.steps;
    const int bytes = share.height * CHUNK / gridDim.x, offset = blockIdx.x * bytes;
    if (!running) {
      for (int step = share.first_step; step < min(share.first_step + CACHED_STEPS, end); ++step)
        tma_prefetch_l2(p.weights + p.weight_index(share.tile, step) * TILE_BYTES, TILE_BYTES);
      pdl_wait();
      running = true;
    }
    Mbarrier& bounded = shared.full[pipe.stage];
    shared.empty[pipe.stage].wait(pipe.parity ^ 1);
    shared.shares[pipe.stage] = share;
    bounded.arrive_expect_tx(16 + ROWS * 2);
    tma_load(shared.scales[pipe.stage], p.scale_sums + group * p.padded_rows + share.row, ROWS * 2, bounded);
    tma_load(&shared.weight_scales[pipe.stage], p.band_bounds + share.tile, 16, bounded);
    pipe.advance();
    for (int step = share.first_step; step < end; ++step, pipe.advance()) {
      const int64_t weight = p.weight_index(share.tile, step), input = p.input_index(group, step, share.row);
      Mbarrier& full = shared.full[pipe.stage];
      shared.empty[pipe.stage].wait(pipe.parity ^ 1);
      full.arrive_expect_tx(TILE_BYTES + 16 + share.height * CHUNK + ROWS * 2);
      if (gridDim.x == 2) {
        tma_multicast(shared.codes[pipe.stage] + offset, p.codes + input * CHUNK + offset, bytes, full, 0b11);
      } else {
        tma_load(shared.codes[pipe.stage], p.codes + input * CHUNK, bytes, full);
      }
      tma_load(shared.weights[pipe.stage], p.weights + weight * TILE_BYTES, TILE_BYTES, full);
      tma_load(shared.scales[pipe.stage], p.scales + input, ROWS * 2, full);
      tma_load(&shared.weight_scales[pipe.stage], p.weight_scales + weight, 16, full);
    }
  });
  shared.empty[pipe.stage].wait(pipe.parity ^ 1);
  shared.shares[pipe.stage].steps = 0;
  shared.full[pipe.stage].arrive();
}

using StagingTile = uint8_t[2][16 * 128];

__device__ __forceinline__ void stage_result(StagingTile& staging, const float (&sums)[64]) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float* s = sums + 8 * j;
    stmatrix(staging[j / 4] + swizzled(lane % 16, j % 4 * 32 + lane / 16 * 16),
                   {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])});
  }
}

// Quantises a warp's 16 rows by 128 outputs, which are one chunk of the next GEMM's input.
__device__ __forceinline__ void store(const NextInput& out, StagingTile& staging, int row, int tile,
                                      const float (&sums)[64]) {
  const int lane = threadIdx.x % 32;
  stage_result(staging, sums);
  __syncwarp();
#pragma unroll
  for (int first = 0; first < 16; first += 4) {
    ChunkShare<> share;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      share.set(half, *reinterpret_cast<const uint4*>(staging[half] + swizzled(first + lane / 8, lane % 8 * 16)));
    out.store(tile, row + first + lane / 8, share);
  }
}

// Hands them to TMA instead, which drops what lies outside the result.
__device__ __forceinline__ void store(const CUtensorMap& out, StagingTile& staging, int row, int tile,
                                      const float (&sums)[64]) {
  const int lane = threadIdx.x % 32;
  tma_store_wait_read();
  stage_result(staging, sums);
  fence_async_proxy();
  __syncwarp();
  if (lane == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&out),
                   "r"(tile * TILE + half * 64), "r"(row), "r"(shared_address(staging[half]))
                   : "memory");
    tma_store_commit();
  }
  __syncwarp();
}

template <int ROWS>
__device__ __forceinline__ void set_anchors(const Shared<ROWS>& shared, int stage, int row, float (&sums)[64]) {
  const float4 w = shared.weight_scales[stage];
  const float bounds[4] = {w.x, w.y, w.z, w.w};
  const uint16_t* own = shared.scales[stage] + row;
#pragma unroll
  for (int i = 0; i < 64; ++i) sums[i] = anchor_for(widen(own[i / 2 % 2 * 8]), bounds[i / 16]);
}

// Sixteen sums belong to a band, and alternate in pairs between two rows.
__device__ __forceinline__ void remove_anchors(float (&sums)[64]) {
#pragma unroll
  for (int band = 0; band < 64; band += 16) {
    const float anchors[2] = {anchor_in_binade(sums[band]), anchor_in_binade(sums[band + 2])};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[band + i] -= anchors[i / 2 % 2];
  }
}

// Where a warp of the cluster that is `back` before this one leaves its sums, and says so.
template <int ROWS>
struct Handover {
  float4* sums;
  int* ready;

  __device__ __forceinline__ Handover(const Gemm& p, int back, int warp, int pass) {
    const int index = ((blockIdx.y - back) * gridDim.x + blockIdx.x) * CONSUMER_WARPS + warp;
    sums = p.partials + (index * (ROWS / 128) + pass) * (16 * 32) + threadIdx.x % 32, ready = p.ready + index;
  }

  __device__ __forceinline__ void leave(const float (&s)[64]) const {
#pragma unroll
    for (int i = 0; i < 64; i += 4) __stcg(sums + i * 8, {s[i], s[i + 1], s[i + 2], s[i + 3]});
  }

  __device__ __forceinline__ void publish() const {
    __syncwarp();
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(ready) : "memory");
  }

  __device__ __forceinline__ void add_to(float (&s)[64]) const {
    for (uint32_t seen = 0, polls = 0; !__all_sync(ALL_LANES, seen);) {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(ready) : "memory");
      if (++polls == MAX_POLLS) __trap();
    }
#pragma unroll
    for (int i = 0; i < 64; i += 4) {
      const float4 part = __ldcg(sums + i * 8);
      s[i] += part.x, s[i + 1] += part.y, s[i + 2] += part.z, s[i + 3] += part.w;
    }
  }
};

// A warp makes PASSES times 16 rows, 128 apart. While one warpgroup adds up a chunk, the other has the tensor cores.
template <int PASSES, int ROWS, int STAGES, typename Out>
__device__ __forceinline__ void multiply(Shared<ROWS>& shared, PipelineState<STAGES>& pipe, const Gemm& p,
                                         const Out& out, const Share& share, int warp) {
  const int lane = threadIdx.x % 32;
  const auto release = [&] {
    __syncwarp();
    if (lane < gridDim.x) shared.empty[pipe.stage].arrive_remote(lane);
  };
  if constexpr (PASSES == 0) {
    for (int step = 0; step <= share.steps; ++step, pipe.advance()) {
      shared.full[pipe.stage].wait(pipe.parity);
      release();
    }
  } else {
    float sums[PASSES][64], chunk[64];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      set_anchors(shared, pipe.stage, pass * 128 + warp * 16 + lane / 4, sums[pass]);
    release();
    pipe.advance();
    const auto finish = [&](int pass) {
      remove_anchors(sums[pass]);
      if (share.helpers < 0) return Handover<ROWS>(p, 0, warp, pass).leave(sums[pass]);
      for (int back = 1; back <= share.helpers; ++back) Handover<ROWS>(p, back, warp, pass).add_to(sums[pass]);
      store(out, shared.results[warp], share.row + pass * 128 + warp * 16, share.tile, sums[pass]);
    };
    const auto run_step = [&](bool last) {
      shared.full[pipe.stage].wait(pipe.parity);
      // Loads between the MMAs would hold them up, so all the scales are read first.
      const float4 w = shared.weight_scales[pipe.stage];
      uint32_t row_scales[PASSES][2];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const uint16_t* own = shared.scales[pipe.stage] + pass * 128 + warp * 16 + lane / 4;
        row_scales[pass][0] = own[0], row_scales[pass][1] = own[8];
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        start_chunk(chunk, smem_descriptor(shared.codes[pipe.stage] + (pass * 128 + warp / 4 * 64) * CHUNK),
                    smem_descriptor(shared.weights[pipe.stage]));
        const float upper = nudged(widen(floored(row_scales[pass][0])));
        const float lower = nudged(widen(floored(row_scales[pass][1])));
        const float scales[2][4] = {{w.x * upper, w.y * upper, w.z * upper, w.w * upper},
                                    {w.x * lower, w.y * lower, w.z * lower, w.w * lower}};
        wgmma_wait(chunk);
        if (pass == PASSES - 1) release();
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[pass][i] = fmaf(chunk[i], scales[i / 2 % 2][i / 16], sums[pass][i]);
        if (last) finish(pass);
      }
      pipe.advance();
    };
    for (int step = 1; step < share.steps; ++step) run_step(false);
    run_step(true);
    if (share.helpers < 0) Handover<ROWS>(p, 0, warp, 0).publish();
  }
}

template <int ROWS, typename Out>
__device__ __forceinline__ void consume(Shared<ROWS>& shared, const Gemm& p, const Out& out) {
  // The shuffles show the compiler that these are the same in all lanes.
  const auto uniform = [](int value) { return __shfl_sync(ALL_LANES, value, 0); };
  const int warp = uniform(threadIdx.x / 32);
  for (PipelineState<Shared<ROWS>::STAGES> pipe;;) {
    shared.full[pipe.stage].wait(pipe.parity);
    const Share& given = shared.shares[pipe.stage];
    const Share share{uniform(given.row), uniform(given.height), uniform(given.tile),
                      0,                  uniform(given.steps),  uniform(given.helpers)};
    if (share.steps == 0) break;
    const int own_rows = share.height - warp / 4 * 64;
    if (ROWS > 128 && own_rows > 128) {
      multiply<ROWS / 128>(shared, pipe, p, out, share, warp);
    } else if (own_rows > 0) {
      multiply<1>(shared, pipe, p, out, share, warp);
    } else {
      multiply<0>(shared, pipe, p, out, share, warp);
    }
  }
  tma_store_wait();
}

template <int ROWS, typename Out>
__global__ void __launch_bounds__(384, 1) gemm(Gemm p, const __grid_constant__ Out out) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared<ROWS>& shared = *reinterpret_cast<Shared<ROWS>*>(memory);
  pdl_launch_dependents();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < Shared<ROWS>::STAGES; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(CONSUMER_WARPS * gridDim.x);
    }
    fence_barrier_init();
  }
  __syncthreads();
  cluster_sync_relaxed();
  if (threadIdx.x >= 32 * CONSUMER_WARPS) {
    setmaxnreg_dec<40>();
    if (threadIdx.x == 32 * CONSUMER_WARPS) produce(shared, p);
    __syncwarp();
    if (gridDim.x > 1) cluster_sync_relaxed();  // a block must outlive its neighbour's arrivals at its barriers
  } else {
    setmaxnreg_inc<232>();
    pdl_wait();
    consume(shared, p, out);
    if (gridDim.x > 1) cluster_sync_relaxed();
  }
}

inline int make_tensor_map(CUtensorMap& map, const Gemm& p, uint16_t* out) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {cuuint64_t(p.outputs), cuuint64_t(p.rows)}, strides[] = {cuuint64_t(p.outputs) * 2};
  const cuuint32_t box[] = {64, 16}, steps[] = {1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, out, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <int ROWS, typename Out>
int run(Gemm p, const Out& out, int multiprocessors, cudaStream_t stream) {
  const int pair = p.tiles_per_group % 2 ? 1 : 2;
  const int patches = (p.rows + ROWS - 1) / ROWS * p.tiles / pair;
  // Under stream-K, no cluster between a patch's first and last may be left without a step.
  const dim3 grid(pair, min(multiprocessors / pair, p.partials ? max(patches * p.steps() / 4, 1) : patches));
  return launch(gemm<ROWS, Out>, {grid, 384, sizeof(Shared<ROWS>), dim3(pair)}, stream, p, out);
}

}  // namespace wide
