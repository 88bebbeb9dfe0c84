// The FP8 GEMM for few rows, which is bound by reading the weights.
//
// A block streams a tile's weights through a pipeline, starting before its predecessors end, and each of its two
// warpgroups multiplies 64 outputs by ROWS rows. Under split-K, a cluster shares a tile's chunks.
#pragma once
#include "linear.cuh"

namespace narrow {

constexpr int CONSUMERS = 32 * CONSUMER_WARPS;
constexpr int RAW_ROWS = 8, RAW_CHUNKS = 24;  // the most that a block quantises by itself
constexpr int RAW_ROW_CHUNKS = 64;            // and the most that its cluster does
constexpr int MAX_SPLITS = 8;
constexpr int CACHED_STEPS = 4;             // prefetched into L2 if there is time left after filling the pipeline
constexpr uint32_t PREFETCH_CLOCKS = 1000;  // with the last sleep, about a step's share of the memory's time

// With RAW, a block quantises its share of the input itself and keeps all of it. Otherwise TMA brings it.
template <int ROWS, bool RAW>
struct Shared {
  static constexpr int STAGES = ROWS == 64 ? 3 : ROWS >= 32 ? 4 : 5;  // up to 64 rows, two blocks fit side by side
  static constexpr int SLOTS = RAW ? RAW_CHUNKS : STAGES;

  uint8_t weights[STAGES][TILE_BYTES];
  float4 parts[ROWS + MAX_SPLITS - 1][32];
  float weight_scales[STAGES][4];
  alignas(16) uint16_t scales[STAGES][ROWS];
  uint16_t scale_sums[STAGES][ROWS];                     // with a tile's first step
  float row_scales[RAW ? RAW_ROW_CHUNKS : 1][RAW_ROWS];  // with RAW, those of all the cluster's chunks
  Mbarrier full[STAGES], empty[STAGES], reduced, scaled;
  volatile bool running;  // the predecessors have ended
  alignas(1024) uint8_t codes[SLOTS][ROWS * CHUNK];  // last, so that unused slots need no memory
};

// A block's steps within each of its tiles, which are blockIdx.y, blockIdx.y + gridDim.y and so on.
struct KRange {
  int first, count;

  __device__ explicit KRange(const Gemm& p) {
    first = p.steps() * blockIdx.x / gridDim.x;
    count = p.steps() * (blockIdx.x + 1) / gridDim.x - first;
  }
};

template <int ROWS, bool RAW>
__device__ __forceinline__ void load_weights(Shared<ROWS, RAW>& shared, const Gemm& p, int tile, KRange range,
                                             int step, int stage) {
  const int64_t index = p.weight_index(tile, range.first + step);
  shared.full[stage].arrive_expect_tx(TILE_BYTES + 16 + (RAW ? 0 : ROWS * (step == 0 ? CHUNK + 4 : CHUNK + 2)));
  tma_load_evict_first(shared.weights[stage], p.weights + index * TILE_BYTES, TILE_BYTES, shared.full[stage]);
  tma_load(shared.weight_scales[stage], p.weight_scales + index, 16, shared.full[stage]);
}

// Sets up the barriers and asks for the first weights.
template <int ROWS, bool RAW>
__device__ __forceinline__ void start(Shared<ROWS, RAW>& shared, const Gemm& p, KRange range) {
  constexpr int STAGES = Shared<ROWS, RAW>::STAGES;
  for (int stage = 0; stage < STAGES; ++stage) {
    shared.full[stage].init(1);
    shared.empty[stage].init(CONSUMER_WARPS);
  }
  shared.reduced.init(1);
  shared.scaled.init(1);
  fence_barrier_init();
  load_weights(shared, p, blockIdx.y, range, 0, 0);
  shared.running = false;
  const int owned_pieces = (ROWS - blockIdx.x + gridDim.x - 1) / gridDim.x;
  shared.reduced.arrive_expect_tx(owned_pieces * (gridDim.x - 1) * sizeof(shared.parts[0]));
  if (RAW) shared.scaled.arrive_expect_tx((p.chunks - range.count) * p.rows * sizeof(float));
}

// Fills the rest of the pipeline. While the predecessors run, that is done no faster than the memory can deliver:
// a queue of our loads would hold up each of their short, dependent ones.
template <int ROWS, bool RAW>
__device__ __forceinline__ void prefetch_weights(Shared<ROWS, RAW>& shared, const Gemm& p, KRange range) {
  constexpr int STAGES = Shared<ROWS, RAW>::STAGES;
  for (int step = 1; step < min(STAGES + CACHED_STEPS, range.count); ++step) {
    const uint32_t since = clock();
    while (!shared.running && uint32_t(clock()) - since < PREFETCH_CLOCKS) __nanosleep(40);
    if (step < STAGES) {
      load_weights(shared, p, blockIdx.y, range, step, step);
    } else if (shared.running) {
      return;
    } else {
      tma_prefetch_l2(p.weights + p.weight_index(blockIdx.y, range.first + step) * TILE_BYTES, TILE_BYTES);
    }
  }
}

template <int ROWS, bool RAW>
__device__ __forceinline__ void produce(Shared<ROWS, RAW>& shared, const Gemm& p, KRange range) {
  constexpr int STAGES = Shared<ROWS, RAW>::STAGES;
  prefetch_weights(shared, p, range);
  pdl_wait();
  PipelineState<STAGES> pipe;
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    const int group = tile / p.tiles_per_group;
    for (int step = 0; step < range.count; ++step, pipe.advance()) {
      if (tile != blockIdx.y || step >= STAGES) {
        shared.empty[pipe.stage].wait(pipe.parity ^ 1);
        load_weights(shared, p, tile, range, step, pipe.stage);
      }
      if constexpr (!RAW) {
        const int64_t index = p.input_index(group, range.first + step, blockIdx.z * ROWS);
        tma_load(shared.codes[pipe.stage], p.codes + index * CHUNK, ROWS * CHUNK, shared.full[pipe.stage]);
        tma_load(shared.scales[pipe.stage], p.scales + index, ROWS * 2, shared.full[pipe.stage]);
        const uint16_t* sums = p.scale_sums + group * p.padded_rows + blockIdx.z * ROWS;
        if (step == 0) tma_load(shared.scale_sums[pipe.stage], sums, ROWS * 2, shared.full[pipe.stage]);
      }
    }
  }
}

// Waits for the input, and quantises PASSES * 32 of its (chunk, row) pieces. Each piece's lanes give its scale
// to the blocks of the cluster, since anchors depend on the whole row.
template <int PASSES>
__device__ __forceinline__ void quantize(Shared<RAW_ROWS, true>& shared, const Gemm& p, RawInput x, KRange range) {
  const uint16_t* group = x.values + blockIdx.y / p.tiles_per_group * x.group_stride;
  ChunkShare<> pieces[PASSES];
  int slots[PASSES], rows[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int piece = (i * CONSUMERS + threadIdx.x) / 8;
    slots[i] = piece / p.rows, rows[i] = piece % p.rows;
    asm volatile("" : "+r"(slots[i]), "+r"(rows[i]));  // keeps the division ahead of the wait
  }
  pdl_wait();
#pragma unroll
  for (int i = 0; i < PASSES; ++i)
    if (slots[i] < range.count)
      pieces[i].load(group + (rows[i] >> p.paired) * x.row_stride, range.first + slots[i], x.inputs);
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const uint32_t scale = pieces[i].scale();
    if (slots[i] < range.count) {
      float* to = &shared.row_scales[range.first + slots[i]][rows[i]];
      if (const int block = threadIdx.x % MAX_SPLITS; block == blockIdx.x) {
        *to = widen(scale);
      } else if (block < gridDim.x) {
        st_async(to, widen(scale), shared.scaled, block);
      }
      pieces[i].store(shared.codes[slots[i]], rows[i], scale, rows[i] & p.paired);
    }
  }
  shared.running = true;
  fence_async_proxy();
  named_barrier_sync(1, CONSUMERS);
  shared.scaled.wait(0);
}

// A lane has two rows in every eight. Returns their sums of scales, as a pair of bfloat16.
template <int ROWS, bool RAW>
__device__ __forceinline__ uint32_t scale_sums(Shared<ROWS, RAW>& shared, const Gemm& p, int stage, int first_row) {
  const int row = first_row + threadIdx.x % 4 * 2;
  if constexpr (RAW) {
    const auto sum = [&](int row) {
      return sum_scales(p.chunks, [&](int chunk) { return shared.row_scales[chunk][row]; });
    };
    return sum(row) | sum(row + 1) << 16;
  } else {
    return *reinterpret_cast<const uint32_t*>(&shared.scale_sums[stage][row]);
  }
}

// Of this warp's outputs.
__device__ __forceinline__ float band_bound(const Gemm& p, int tile) {
  float bound;
  const float* from = &p.band_bounds[min(tile, p.tiles - 1)].x + threadIdx.x / 64;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(bound) : "l"(from));  // volatile, so that it starts early
  return bound;
}

template <int ROWS, bool RAW, int STAGES>
__device__ __forceinline__ void multiply(Shared<ROWS, RAW>& shared, PipelineState<STAGES>& pipe, KRange range,
                                         float (&sums)[ROWS / 2]) {
  // The shuffle shows the compiler that the descriptors are the same in all lanes, which makes the loop much shorter.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const uint64_t weights = smem_descriptor(shared.weights[0] + warp / 4 * 64 * CHUNK);
  const uint64_t codes = smem_descriptor(shared.codes);
  for (int step = 0; step < range.count; ++step, pipe.advance()) {
    const int slot = RAW ? step : pipe.stage;
    float chunk[ROWS / 2];
    shared.full[pipe.stage].wait(pipe.parity);
    const float weight_scale = nudged(shared.weight_scales[pipe.stage][warp / 2]);
    uint32_t scales[ROWS / 8];
    if constexpr (RAW) {
      const float* pair = shared.row_scales[range.first + step] + lane % 4 * 2;
      scales[0] = __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
    } else {
#pragma unroll
      for (int j = 0; j < ROWS / 8; ++j) scales[j] = reinterpret_cast<uint32_t*>(shared.scales[slot])[4 * j + lane % 4];
    }
    start_chunk(chunk, weights + pipe.stage * (TILE_BYTES / 16), codes + slot * (ROWS * CHUNK / 16));
    wgmma_wait(chunk);
    __syncwarp();
    if (lane == 0) shared.empty[pipe.stage].arrive();
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) {
      const float2 pair = unpack_bf16(floored(scales[i / 4]));
      sums[i] = fmaf(chunk[i], weight_scale * (i % 2 ? pair.y : pair.x), sums[i]);
    }
  }
#pragma unroll
  for (float& sum : sums) sum -= anchor_in_binade(sum);
}

// A piece is one warp's 16 outputs for 8 rows. Those of a block are numbered warp * ROWS / 8 + row / 8.
template <int ROWS>
__device__ __forceinline__ void store(const Gemm& p, uint16_t* out, int tile, int piece, float4 sums) {
  const int lane = threadIdx.x % 32, output = tile * TILE + piece / (ROWS / 8) * 16 + lane % 4 * 2;
  const int64_t row = blockIdx.z * ROWS + piece % (ROWS / 8) * 8 + lane / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t pair = half ? pack_bf16(sums.z, sums.w) : pack_bf16(sums.x, sums.y);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));  // from two rows to two outputs
    if (row < p.rows && !(row & p.paired) && output < p.outputs)
      *reinterpret_cast<uint32_t*>(out + (row >> p.paired) * p.outputs + output + half * 8) = pair;
  }
}

// Deals the pieces out to the blocks of the cluster, each of which adds up and stores its own.
template <int ROWS, bool RAW>
__device__ __forceinline__ void reduce_splits(Shared<ROWS, RAW>& shared, const Gemm& p, uint16_t* out,
                                           const float (&sums)[ROWS / 2]) {
  const int warp = threadIdx.x / 32, splits = gridDim.x;
  float4* parts = shared.parts[0] + threadIdx.x % 32;
  int owner = warp * (ROWS / 8) % splits, slot = warp * (ROWS / 8) - owner + blockIdx.x;
#pragma unroll
  for (int i = 0; i < ROWS / 2; i += 4) {
    const float4 part = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    if (owner == blockIdx.x) {
      parts[slot * 32] = part;
    } else {
      st_async(parts + slot * 32, part, shared.reduced, owner);
    }
    if (++owner == splits) owner = 0, slot += splits;
  }
  named_barrier_sync(1, CONSUMERS);
  shared.reduced.wait(0);
  for (int piece = warp * splits + blockIdx.x; piece < ROWS; piece += CONSUMER_WARPS * splits) {
    float4 total = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; ++split) {
      const float4 part = split < splits ? parts[(piece - blockIdx.x + split) * 32] : float4{};
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    store<ROWS>(p, out, blockIdx.y, piece, total);
  }
}

// The grid is (splits, tiles or fewer, rows / ROWS). With several splits, each cluster has one tile.
// PASSES is 0 if the input is already quantised.
template <int ROWS, int PASSES>
__global__ void __launch_bounds__(CONSUMERS + 32, ROWS > 64 ? 1 : 2) gemm(Gemm p, RawInput x, uint16_t* out) {
  using Memory = Shared<ROWS, (PASSES > 0)>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  const KRange range(p);
  const bool split = gridDim.x > 1;
  if (threadIdx.x == CONSUMERS) start(shared, p, range);
  __syncthreads();
  if (split) cluster_sync_relaxed();
  if (threadIdx.x == CONSUMERS) {
    produce(shared, p, range);
    pdl_launch_dependents();  // any sooner, and the next GEMM's prefetches would delay this one's weights
  }
  if (threadIdx.x >= CONSUMERS) return;

  float bound = band_bound(p, blockIdx.y);
  if constexpr (PASSES > 0) {
    quantize<PASSES>(shared, p, x, range);
  } else {
    pdl_wait();
    shared.running = true;
  }
  PipelineState<Memory::STAGES> pipe;
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    float sums[ROWS / 2];
    if (PASSES == 0) shared.full[pipe.stage].wait(pipe.parity);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
      const float2 pair = unpack_bf16(scale_sums(shared, p, pipe.stage, 2 * i));
      sums[i] = sums[i + 2] = anchor_for(pair.x, bound), sums[i + 1] = sums[i + 3] = anchor_for(pair.y, bound);
    }
    bound = band_bound(p, tile + gridDim.y);
    multiply(shared, pipe, range, sums);
    if (PASSES > 0 && p.paired) sums[0] += sums[1], sums[2] += sums[3];  // exactly, since they had one anchor
    if (split) return reduce_splits(shared, p, out, sums);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
      const int piece = threadIdx.x / 32 * (ROWS / 8) + i / 4;
      store<ROWS>(p, out, tile, piece, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }
}

template <int ROWS, int PASSES = 0>
int run(Gemm p, RawInput x, uint16_t* out, int splits, int clusters, cudaStream_t stream) {
  const auto kernel = gemm<ROWS, PASSES>;
  const dim3 grid(splits, clusters, (p.rows + ROWS - 1) / ROWS);
  const int unused_slots = PASSES > 0 ? RAW_CHUNKS - (p.chunks + splits - 1) / splits : 0;
  size_t bytes = sizeof(Shared<ROWS, (PASSES > 0)>) - unused_slots * ROWS * CHUNK;
  // Larger clusters cannot reach every SM, so their blocks have to double up.
  if (splits <= 2) bytes = max(bytes, EXCLUSIVE_SHARED_BYTES);
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeClusterSchedulingPolicyPreference,
                                                  cudaClusterSchedulingPolicyLoadBalancing);
  return status ? status : launch_beside_gemm(kernel, {grid, CONSUMERS + 32, bytes, dim3(splits)}, stream, p, x, out);
}

}  // namespace narrow
