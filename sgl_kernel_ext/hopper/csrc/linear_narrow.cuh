// The FP8 product for few rows, which is bound by reading the weights.
//
// A block streams a tile's weights through a ring, starting before its predecessors end, and each of its two
// warpgroups multiplies 64 outputs by ROWS rows. A cluster splits a tile's chunks among its blocks.
#pragma once
#include "linear.cuh"

namespace narrow {

#ifndef NARROW_RING
#define NARROW_RING 5
#endif

constexpr int CONSUMERS = 32 * CONSUMER_WARPS;
constexpr int RAW_ROWS = 8, RAW_CHUNKS = 24;  // the most that a block quantises by itself
constexpr int MOST_PARTS = 14;                // splits * ceil(8 warps / splits), for up to 8 splits

struct RawInput {
  const uint16_t* values;  // bfloat16 [rows, groups, inputs]
  int64_t row_stride, group_stride;
  int inputs;
};

// With RAW, a block quantises its share of the input itself and keeps all of it. Otherwise it comes through the ring.
template <int ROWS, bool RAW>
struct Shared {
  static constexpr int STAGES = ROWS >= 64 ? 4 : NARROW_RING;
  static constexpr int SLOTS = RAW ? RAW_CHUNKS : STAGES;
  static constexpr bool PARTS_IN_RING = ROWS > 16;

  uint8_t weights[STAGES][TILE_BYTES];
  uint8_t codes[SLOTS][ROWS * CHUNK];
  float4 parts[PARTS_IN_RING ? 1 : MOST_PARTS * ROWS * 4];
  float weight_scales[STAGES][4];
  uint16_t scales[SLOTS][ROWS];
  Barrier full[STAGES], empty[STAGES], gathered;
};

// A block's steps within each of its tiles, which are blockIdx.y, blockIdx.y + gridDim.y and so on.
struct Share {
  int first, count;

  __device__ explicit Share(const Product& p) {
    first = p.steps() * blockIdx.x / gridDim.x;
    count = p.steps() * (blockIdx.x + 1) / gridDim.x - first;
  }
};

template <int ROWS, bool RAW>
__device__ __forceinline__ void produce(Shared<ROWS, RAW>& shared, const Product& p, Share share, int prefetch) {
  constexpr int STAGES = Shared<ROWS, RAW>::STAGES;
  const auto load_weights = [&](int tile, int step, int stage) {
    const int64_t index = p.weight_index(tile, share.first + step);
    shared.full[stage].arrive_expecting(TILE_BYTES + 16 + (RAW ? 0 : ROWS * (CHUNK + 2)));
    bulk_load_once(shared.weights[stage], p.weights + index * TILE_BYTES, TILE_BYTES, shared.full[stage]);
    bulk_load(shared.weight_scales[stage], p.weight_scales + index, 16, shared.full[stage]);
  };
  const int early = min(STAGES, share.count);
  for (int step = 0; step < early; ++step) load_weights(blockIdx.y, step, step);
  if (prefetch >= 100) await_predecessors();
  for (int step = early; step < min(early + prefetch % 100, share.count); ++step)
    prefetch_to_l2(p.weights + p.weight_index(blockIdx.y, share.first + step) * TILE_BYTES, TILE_BYTES);
  await_predecessors();

  RingCursor<STAGES> ring;
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    const int group = tile / p.tiles_per_group;
    for (int step = 0; step < share.count; ++step, ring.advance()) {
      if (tile != blockIdx.y || step >= early) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        load_weights(tile, step, ring.stage);
      }
      if constexpr (!RAW) {
        const int64_t index = p.input_index(group, share.first + step, blockIdx.z * ROWS);
        bulk_load(shared.codes[ring.stage], p.codes + index * CHUNK, ROWS * CHUNK, shared.full[ring.stage]);
        bulk_load(shared.scales[ring.stage], p.scales + index, ROWS * 2, shared.full[ring.stage]);
      }
    }
  }
}

// Waits for the input, and quantises PASSES * 32 of its (chunk, row) pieces.
template <int PASSES>
__device__ __forceinline__ void quantize(Shared<RAW_ROWS, true>& shared, const Product& p, RawInput x, Share share) {
  const uint16_t* group = x.values + blockIdx.y / p.tiles_per_group * x.group_stride;
  ChunkShare pieces[PASSES];
  int slots[PASSES], rows[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const int piece = (i * CONSUMERS + threadIdx.x) / 8;
    slots[i] = piece / p.rows, rows[i] = piece % p.rows;
    asm volatile("" : "+r"(slots[i]), "+r"(rows[i]));  // keeps the division ahead of the wait
  }
  await_predecessors();
#pragma unroll
  for (int i = 0; i < PASSES; ++i)
    if (slots[i] < share.count) pieces[i].load(group + rows[i] * x.row_stride, share.first + slots[i], x.inputs);
#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const uint32_t scale = pieces[i].scale();
    if (slots[i] < share.count) {
      pieces[i].store(shared.codes[slots[i]], rows[i], scale);
      shared.scales[slots[i]][rows[i]] = scale;
    }
  }
  publish_shared();
  sync_threads(1, CONSUMERS);
}

template <int ROWS, bool RAW, int STAGES>
__device__ __forceinline__ void multiply(Shared<ROWS, RAW>& shared, RingCursor<STAGES>& ring, int steps,
                                         float (&sums)[ROWS / 2]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const int slot = RAW ? step : ring.stage;
    float chunk[ROWS / 2];
    shared.full[ring.stage].wait(ring.parity);
    start_chunk(chunk, shared.weights[ring.stage] + warp / 4 * 64 * CHUNK, shared.codes[slot]);
    const float weight_scale = shared.weight_scales[ring.stage][warp / 2];
    uint32_t scales[ROWS / 8];
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) scales[j] = reinterpret_cast<uint32_t*>(shared.scales[slot])[4 * j + lane % 4];
    wgmma_wait(chunk);
    __syncwarp();
    if (lane == 0) shared.empty[ring.stage].arrive();
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i)
      sums[i] = fmaf(chunk[i], weight_scale * (i % 2 ? high_half(scales[i / 4]) : low_half(scales[i / 4])), sums[i]);
  }
}

// Warp w's sums meet in the block of rank w % splits. Returns whether this warp now holds the totals.
template <int ROWS, bool RAW>
__device__ __forceinline__ bool add_splits(Shared<ROWS, RAW>& shared, float (&sums)[ROWS / 2]) {
  constexpr bool IN_RING = Shared<ROWS, RAW>::PARTS_IN_RING;
  const int warp = threadIdx.x / 32, splits = gridDim.x, owner = warp % splits;
  float4* parts = IN_RING ? reinterpret_cast<float4*>(shared.weights) : shared.parts;
  parts += warp / splits * splits * ROWS * 4 + threadIdx.x % 32;
  if (IN_RING) sync_cluster();
#pragma unroll
  for (int j = 0; j < ROWS / 8; ++j) {
    const float4 part = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
    send_to_peer(parts + blockIdx.x * ROWS * 4 + j * 32, part, shared.gathered, owner);
    sums[4 * j] = sums[4 * j + 1] = sums[4 * j + 2] = sums[4 * j + 3] = 0;
  }
  if (owner != blockIdx.x) return false;
  shared.gathered.wait(0);
  for (int split = 0; split < splits; ++split) {
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) {
      const float4 part = parts[split * ROWS * 4 + j * 32];
      sums[4 * j] += part.x, sums[4 * j + 1] += part.y, sums[4 * j + 2] += part.z, sums[4 * j + 3] += part.w;
    }
  }
  return true;
}

template <int ROWS>
__device__ __forceinline__ void store(const Product& p, uint16_t* out, int tile, const float (&sums)[ROWS / 2]) {
  const int lane = threadIdx.x % 32, first_output = tile * TILE + threadIdx.x / 32 * 16;
  if (first_output >= p.outputs) return;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    uint32_t pair = pack_bf16(sums[2 * i], sums[2 * i + 1]);  // two rows of an output become two outputs of a row
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    const int64_t row = blockIdx.z * ROWS + i / 2 * 8 + lane / 4;
    if (row < p.rows) *reinterpret_cast<uint32_t*>(out + row * p.outputs + first_output + i % 2 * 8 + lane % 4 * 2) = pair;
  }
}

// The grid is (splits, tiles or fewer, rows / ROWS). With several splits, each cluster has one tile.
// PASSES is 0 if the input is already quantised.
template <int ROWS, int PASSES>
__global__ void __launch_bounds__(CONSUMERS + 32, ROWS > 64 ? 1 : 2) product(Product p, RawInput x, uint16_t* out, int prefetch) {
  using Memory = Shared<ROWS, (PASSES > 0)>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  const int splits = gridDim.x;
  const Share share(p);
  release_successor();
  if (threadIdx.x == CONSUMERS) {
    for (int stage = 0; stage < Memory::STAGES; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(CONSUMER_WARPS);
    }
    shared.gathered.init(1);
    const int owned_warps = (CONSUMER_WARPS - blockIdx.x + splits - 1) / splits;
    shared.gathered.arrive_expecting(owned_warps * splits * 16 * ROWS * sizeof(float));
    publish_barriers();
  }
  sync_cluster();

  if (threadIdx.x >= CONSUMERS) {
    if (threadIdx.x == CONSUMERS) produce(shared, p, share, prefetch);
    __syncwarp();
    if (Memory::PARTS_IN_RING && splits > 1) sync_cluster();
    return;
  }
  if constexpr (PASSES > 0) {
    quantize<PASSES>(shared, p, x, share);
  } else {
    await_predecessors();
  }
  RingCursor<Memory::STAGES> ring;
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    float sums[ROWS / 2] = {};
    multiply(shared, ring, share.count, sums);
    if (splits == 1 || add_splits(shared, sums)) store<ROWS>(p, out, tile, sums);
  }
}

template <int ROWS, int PASSES = 0>
int run(Product p, RawInput x, uint16_t* out, int splits, int workers, int prefetch, cudaStream_t stream) {
  const dim3 grid(splits, workers, (p.rows + ROWS - 1) / ROWS);
  const LaunchShape shape{grid, CONSUMERS + 32, sizeof(Shared<ROWS, (PASSES > 0)>), dim3(splits)};
  return launch(product<ROWS, PASSES>, shape, stream, p, x, out, prefetch);
}

}  // namespace narrow
