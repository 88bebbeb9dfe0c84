// The FP8 GEMM for many rows, which is bound by the tensor cores.
//
// Blocks stay resident and take patches of ROWS rows by 128 outputs in turn. The two blocks of a cluster take
// neighbouring tiles, and each fetches half of their common input for both.
#pragma once
#include <cuda.h>
#include <cudaTypedefs.h>

#include "linear.cuh"

namespace wide {

constexpr int BAND_ROWS = 2048;  // so many rows of the input stay in the L2 cache while every tile passes over them

template <int ROWS>
struct Shared {
  static constexpr int STAGES = ROWS == 256 ? 4 : 6;

  uint8_t weights[STAGES][TILE_BYTES];
  uint8_t codes[STAGES][ROWS * CHUNK];
  uint8_t results[CONSUMER_WARPS][2][16 * 128];  // each warp's 16 rows, as two swizzled tiles of 64 outputs
  uint16_t scales[STAGES][ROWS];
  float4 weight_scales[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

// Calls visit(first row, tile) for each of this block's patches. The grid is (cluster size, clusters).
template <int ROWS, typename Visit>
__device__ __forceinline__ void for_each_patch(const Gemm& p, Visit visit) {
  constexpr int BAND = BAND_ROWS / ROWS;
  const int down = (p.rows + ROWS - 1) / ROWS, across = p.tiles / gridDim.x;
  for (int patch = blockIdx.y; patch < down * across; patch += gridDim.y) {
    const int top = patch / (BAND * across) * BAND, within = patch - top * across, height = min(BAND, down - top);
    visit((top + within % height) * ROWS, within / height * gridDim.x + blockIdx.x);
  }
}

// A patch's first stage holds only what its anchors are made of, in place of the scales.
template <int ROWS>
__device__ __forceinline__ void produce(Shared<ROWS>& shared, const Gemm& p) {
  const int bytes = ROWS * CHUNK / gridDim.x, offset = blockIdx.x * bytes;
  PipelineState<Shared<ROWS>::STAGES> pipe;
  for_each_patch<ROWS>(p, [&](int row, int tile) {
    const int group = tile / p.tiles_per_group;
    Mbarrier& bounded = shared.full[pipe.stage];
    shared.empty[pipe.stage].wait(pipe.parity ^ 1);
    bounded.arrive_expect_tx(16 + ROWS * 2);
    tma_load(shared.scales[pipe.stage], p.scale_sums + group * p.padded_rows + row, ROWS * 2, bounded);
    tma_load(&shared.weight_scales[pipe.stage], p.band_bounds + tile, 16, bounded);
    pipe.advance();
    for (int step = 0; step < p.steps(); ++step, pipe.advance()) {
      const int64_t weight = p.weight_index(tile, step), input = p.input_index(group, step, row);
      Mbarrier& full = shared.full[pipe.stage];
      shared.empty[pipe.stage].wait(pipe.parity ^ 1);
      full.arrive_expect_tx(TILE_BYTES + 16 + ROWS * (CHUNK + 2));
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
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  stage_result(staging, sums);
  fence_async_proxy();
  __syncwarp();
  if (lane == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&out),
                   "r"(tile * TILE + half * 64), "r"(row), "r"(shared_address(staging[half]))
                   : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

template <int ROWS, int STAGES>
__device__ __forceinline__ void set_anchors(Shared<ROWS>& shared, PipelineState<STAGES>& pipe, int warp, int lane,
                                            float (&sums)[ROWS / 128][64]) {
  shared.full[pipe.stage].wait(pipe.parity);
  const float4 w = shared.weight_scales[pipe.stage];
  const float bounds[4] = {w.x, w.y, w.z, w.w};
#pragma unroll
  for (int pass = 0; pass < ROWS / 128; ++pass) {
    const uint16_t* own = shared.scales[pipe.stage] + pass * 128 + warp * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[pass][i] = anchor_for(widen(own[i / 2 % 2 * 8]), bounds[i / 16]);
  }
  __syncwarp();
  if (lane < gridDim.x) shared.empty[pipe.stage].arrive_remote(lane);
  pipe.advance();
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

// While one warpgroup adds up a chunk, the other has the tensor cores.
template <int ROWS, typename Out>
__device__ __forceinline__ void consume(Shared<ROWS>& shared, const Gemm& p, const Out& out) {
  constexpr int PASSES = ROWS / 128;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  PipelineState<Shared<ROWS>::STAGES> pipe;
  for_each_patch<ROWS>(p, [&](int row, int tile) {
    float sums[PASSES][64], chunk[64];
    set_anchors(shared, pipe, warp, lane, sums);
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
        const float upper = avoid_ties(widen(floored(row_scales[pass][0])));
        const float lower = avoid_ties(widen(floored(row_scales[pass][1])));
        const float scales[2][4] = {{w.x * upper, w.y * upper, w.z * upper, w.w * upper},
                                    {w.x * lower, w.y * lower, w.z * lower, w.w * lower}};
        wgmma_wait(chunk);
        if (pass == PASSES - 1) {
          __syncwarp();
          if (lane < gridDim.x) shared.empty[pipe.stage].arrive_remote(lane);
        }
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[pass][i] = fmaf(chunk[i], scales[i / 2 % 2][i / 16], sums[pass][i]);
        if (last) remove_anchors(sums[pass]);
        if (last) store(out, shared.results[warp], row + pass * 128 + warp * 16, tile, sums[pass]);
      }
      pipe.advance();
    };
    for (int step = 1; step < p.steps(); ++step) run_step(false);
    run_step(true);
  });
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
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
  pdl_wait();
  if (threadIdx.x >= 32 * CONSUMER_WARPS) {
    setmaxnreg_dec<40>();
    if (threadIdx.x == 32 * CONSUMER_WARPS) produce(shared, p);
    __syncwarp();
    cluster_sync_relaxed();  // a block must outlive its neighbour's arrivals at its barriers
  } else {
    setmaxnreg_inc<232>();
    consume(shared, p, out);
    cluster_sync_relaxed();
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
  const dim3 grid(pair, min(multiprocessors, (p.rows + ROWS - 1) / ROWS * p.tiles) / pair);
  return launch(gemm<ROWS, Out>, {grid, 384, sizeof(Shared<ROWS>), dim3(pair)}, stream, p, out);
}

}  // namespace wide
