// Attention for many rows of few heads. So few heads share an entry that passing its values through shared memory
// would take longer than anything else. A tile therefore stays packed there and is unpacked twice: each warp scores 16
// of its entries, and then sums a quarter of its features.
//
// A block takes HEADS heads of one row. Issuing instructions is the bound, so neither prefetching nor wgmma helps.
#pragma once
#include <algorithm>

#include "attention_packed.cuh"
#include "linear_input.cuh"

namespace narrow {

using namespace packed;

constexpr int kThreads = 128;

template <int HEADS>
struct Shared {
  Panel<HEADS> queries[kPanels], weights;
  uint8_t records[kTile / 8 * std::max(Q8Records::kPitch, EntryRecords::kPitch)];
  union alignas(16) {
    uint32_t norms[HEADS];
    float by_warp[HEADS][4];
  };
  RowEntries entries;
};

constexpr int kBlocksPerSm = kMixed ? 3 : 4;
static_assert(sizeof(Shared<16>) <= (228 / kBlocksPerSm - 1) * 1024);

// A thread's part in its block's row.
template <int HEADS>
struct Row {
  static constexpr int kGroups = HEADS / kGroup;
  static_assert(kGroups <= 2);

  const Params& p;
  Shared<HEADS>& s;
  float acc[8][4 * kGroups] = {};  // acc[i] has the features 2i and 2i + 1 of block 8 * warp + g
  float2 row_max[kGroups];
  float2 row_sum = {};  // the warp's quarter, as `reduce_entries` leaves it

  __device__ __forceinline__ static int first_head() { return blockIdx.y * HEADS; }

  __device__ __forceinline__ void locate(int segment) {
    Indices<kThreads> indices;
    indices.load(p, blockIdx.x, segment);
    s.entries.locate(p, blockIdx.x, indices);
    __syncthreads();
  }

  __device__ __forceinline__ void begin() {
    Queries<HEADS, kThreads / 32> queries;
    queries.load(p, blockIdx.x, first_head());
    find_norms(p, blockIdx.x, first_head(), s.norms);
    locate(0);
    queries.store(s.queries, s.entries, s.norms);
#pragma unroll
    for (float2& both : row_max) both = {kNoMax, kNoMax};
  }

  // Makes a result of `reduce_entries` visible to the other warps.
  __device__ __forceinline__ void share(float2 value) const {
    const unsigned head = own_head(lane_g());
    if (lane_g() < kGroups) s.by_warp[head][own_warp()] = value.x, s.by_warp[head + 1][own_warp()] = value.y;
    __syncthreads();
  }

  // The maxima seldom rise, so the weights are first made as if they did not.
  __device__ __forceinline__ void online_softmax(const Logits<HEADS>& logits) {
    const auto store_weights = [&] { return logits.store_weights(s.weights, [&](int i) { return row_max[i]; }); };
    float2 sum = store_weights(), own_rescale = {1, 1};
    bool rises = false;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 best = logits.own_max(group);
      rises |= must_rise(row_max[group].x, best.x) | must_rise(row_max[group].y, best.y);
    }
    if (__syncthreads_or(rises)) {
      share(logits.warp_max());
      const auto best = [&](int head) {
        const float4 parts = read<float4>(s.by_warp[head]);
        return fmaxf(fmaxf(parts.x, parts.y), fmaxf(parts.z, parts.w));
      };
      float2 rescale[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        rescale[group] = {raise_max(row_max[group].x, best(own_head(group))),
                          raise_max(row_max[group].y, best(own_head(group) + 1))};
      }
      const float2 first = rescale[0], last = rescale[kGroups - 1];
      own_rescale = {lane_g() % 2 ? last.x : first.x, lane_g() % 2 ? last.y : first.y};
#pragma unroll
      for (auto& result : acc) scale_heads(result, [&](int group) { return rescale[group]; });
      sum = store_weights();
      __syncthreads();
    }
    row_sum = {fmaf(row_sum.x, own_rescale.x, sum.x), fmaf(row_sum.y, own_rescale.y, sum.y)};
  }

  template <typename Records>
  __device__ __forceinline__ void gemm_pv() {
    const unsigned block = 8 * own_warp() + lane_g();
    const uint8_t* even = s.records + Records::offset(2 * lane_t());
    const uint8_t* odd = s.records + Records::offset(2 * lane_t() + 1);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      uint4 weights[kGroups];
      for (int group = 0; group < kGroups; ++group) weights[group] = load_heads(s.weights, group, half);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int early_at = (4 * half + 2 * step) * Records::kPitch, late_at = early_at + Records::kPitch;
        uint4 early[4], late[4];
        const auto unpack = [&](int at, uint4 (&to)[4]) {
          Records::unpack_values(even + at, odd + at, block, Records::factors(even + at, odd + at, block), to);
        };
        unpack(early_at, early), unpack(late_at, late);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            mma_heads(acc[2 * i], group, {early[i].x, early[i].y, late[i].x, late[i].y}, weights[group], step);
            mma_heads(acc[2 * i + 1], group, {early[i].z, early[i].w, late[i].z, late[i].w}, weights[group], step);
          }
        }
      }
    }
  }

  template <typename Records>
  __device__ __forceinline__ void attend_tiles(int first, int end) {
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
      __syncthreads();
      fetch_keys<Records>(p, s.entries, tile, s.records);
      cp_async_wait_all();
      __syncwarp();
      Logits<HEADS> logits;
      gemm_qk<Records>(logits, s.queries, s.records);
      logits.mask(s.entries.seen(tile));
      online_softmax(logits);
      gemm_pv<Records>();
    }
  }

  // Calls put(head of the block, first feature, eight values) for all that this thread holds.
  template <typename Put>
  __device__ __forceinline__ void for_each_result(Put put) {
    const int first = 16 * (8 * own_warp() + lane_g());
    float sinks[2 * kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) sinks[i] = p.sink[min(first_head() + own_head(i / 2) + i % 2, p.heads - 1)];
    share(row_sum);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, h = i % 2;
      const float4 parts = read<float4>(s.by_warp[own_head(group) + h]);
      const float own_max = h ? row_max[group].y : row_max[group].x;
      const float scale = output_scale(own_max, (parts.x + parts.y) + (parts.z + parts.w), sinks[i]);
      const int at = 4 * group + h;
      const auto pair = [&](int j) { return pack_bf16(acc[j][at] * scale, acc[j][at + 2] * scale); };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 eight = {pair(4 * half), pair(4 * half + 1), pair(4 * half + 2), pair(4 * half + 3)};
        if (first >= kRopeStart) rotate(eight, s.entries.angles + (first - kRopeStart) / 4 + 2 * half, -1.0f);
        put(own_head(group) + h, first + 8 * half, eight);
      }
    }
  }

  __device__ __forceinline__ void finish(bf16* out) {
    bf16* heads = out + (int64_t(blockIdx.x) * p.heads + first_head()) * kHeadDim;
    for_each_result([&](int head, int first, uint4 eight) {
      if (first_head() + head < p.heads) *reinterpret_cast<uint4*>(heads + head * kHeadDim + first) = eight;
    });
  }

  // For a block with all the row's heads. A warp has one chunk of each, which its lanes swap where the queries were.
  __device__ __forceinline__ void finish(const NextInput& out) {
    uint4* results = reinterpret_cast<uint4*>(s.queries);
    for_each_result([&](int head, int first, uint4 eight) { results[(head * kHeadDim + first) / 8] = eight; });
    __syncwarp();
#pragma unroll
    for (int first = 0; first < HEADS; first += 4) {
      const int chunk = (first + threadIdx.x % 32 / 8) * (kHeadDim / CHUNK) + own_warp();
      ChunkShare<> values;
#pragma unroll
      for (int piece = 0; piece < values.PIECES; ++piece)
        values.set(piece, results[(chunk * CHUNK + values.offset(piece)) / 8]);
      out.store(chunk, blockIdx.x, values);
    }
  }
};

// The grid is [rows, shares of HEADS heads].
template <int HEADS, typename Out>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) attend(const __grid_constant__ Params p, Out out) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Row<HEADS> row{p, *reinterpret_cast<Shared<HEADS>*>(memory)};
  pdl_launch_dependents();
  pdl_wait();
  row.begin();
  row.template attend_tiles<Q8Records>(0, p.q8_tiles());
  for (int segment = 1;; ++segment) {
    row.template attend_tiles<EntryRecords>(p.q8_tiles(), row.s.entries.count_tiles(p));
    if (!row.s.entries.continues()) break;
    __syncthreads();
    row.locate(segment);
  }
  row.finish(out);
}

}  // namespace narrow
