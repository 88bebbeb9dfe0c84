// Attention for few rows. A cluster takes HEADS heads of one row. Its blocks split QK by tiles, exchange their maxima
// and then their weights through distributed shared memory, and split PV by features. So no sum is split.
#pragma once
#include "attention_packed.cuh"

namespace split {

using namespace packed;

constexpr int kMaxTiles = 10;
constexpr int kMaxValueTiles = 12;  // where a tile of the window counts twice, for its wider codes

template <int HEADS, int BLOCKS>
struct Block {
  static constexpr int kGroups = HEADS / kGroup;
  static constexpr int kWarpgroups = (kMaxTiles + BLOCKS - 1) / BLOCKS;  // each scores a tile
  static constexpr int kThreads = 128 * kWarpgroups;
  static constexpr int kSlices = kPanels / BLOCKS;  // of 64 features; the first warpgroups each sum one
  static constexpr int kQ8Tiles = (kWindowTiles + BLOCKS - 1) / BLOCKS;
  static constexpr int kLocators = 256;  // threads
  static constexpr int kValueTurns = (kMaxTiles + kWarpgroups - 1) / kWarpgroups;
  // Whether there is room to fetch the values along with the keys. Otherwise they take the keys' place.
  static constexpr bool kEarlyValues = BLOCKS > 2 && HEADS < 64;
  using Scales = uint32_t[kValueTurns][kSlices];
  static_assert(kSlices < kWarpgroups, "the last warpgroup is free for the row sums");

  __host__ __device__ static constexpr int keys_offset(int warpgroup) {
    const int wide = warpgroup < kQ8Tiles ? warpgroup : kQ8Tiles;
    return 8 * (wide * Q8Records::kPitch + (warpgroup - wide) * Q4Records::kPitch);
  }

  struct Values {
    uint4 codes[2 * kSlices][kMaxValueTiles * kTile + 4];  // for each 32 features, entry by entry
    uint16_t factors[kMaxTiles][4 * kSlices][4][8][2];     // of each block; entry 8i + 2t + j is at [t][i][j]
  };

  struct Keys {
    Panel<HEADS> queries[kPanels];
    uint8_t keys[keys_offset(kWarpgroups)];
  };

  struct Shared {
    union {
      Keys qk;
      struct {
        Panel<HEADS> weights[kMaxTiles];
        uint8_t gap[kEarlyValues ? sizeof(Keys) - kMaxTiles * sizeof(Panel<HEADS>) : 16];
        Values values;
      } pv;
    };
    union {
      float by_warp[4][HEADS];
      struct {
        float row_max[HEADS], rescale[HEADS];
      };
    } maxima[kMaxTiles];
    float sums[kMaxTiles][4][HEADS];  // by warp
    float output_scales[HEADS];
    RowEntries entries;
    Mbarrier maxima_in, weights_in;
  };

  const Params& p;
  Shared& s;
  const unsigned rank = blockIdx.y, first_head = blockIdx.z * HEADS;
  const unsigned warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  const int tile = rank + BLOCKS * warpgroup;
  int tiles = 0;

  __device__ __forceinline__ uint8_t* keys() const { return s.qk.keys + keys_offset(warpgroup); }

  __device__ __forceinline__ void locate(Indices<kLocators>& indices) {
    if (threadIdx.x < kLocators) indices.load(p, blockIdx.x), s.entries.locate(p, blockIdx.x, indices);
    __syncthreads();
    tiles = s.entries.count_tiles(p);
  }

  __device__ __forceinline__ void fetch_tile() const {
    if (tile < p.window_tiles) fetch_keys<Q8Records>(p, s.entries, tile, keys());
    else if (tile < tiles) fetch_keys<Q4Records>(p, s.entries, tile, keys());
  }

  // Calls work(turn, tile) for the tiles whose values this warpgroup brings. Two threads share an entry.
  template <typename Work>
  __device__ __forceinline__ void for_value_tiles(Work work) const {
#pragma unroll
    for (int turn = 0; turn < kValueTurns; ++turn) {
      if (const int tile = turn * kWarpgroups + warpgroup; tile < tiles) work(turn, tile);
    }
  }

  // Starts to copy the block's features of every entry, and to load their scales.
  __device__ __forceinline__ void fetch_values(Scales& scales) const {
    const unsigned entry = threadIdx.x % 128 / 2, half = threadIdx.x % 2, piece = 2 * kSlices * rank + half;
    for_value_tiles([&](int turn, int tile) {
      if (turn * kWarpgroups < kWindowTiles && tile < p.window_tiles) {
        const uint8_t* record = s.entries.window_record(tile, entry);
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i) {
          const uint8_t* from = record + 32 * (piece - half + i) + 16 * half;
          cp_async<16>(&s.pv.values.codes[i][2 * (tile * kTile + entry) + half], from);
          if (i % 2 == 0) scales[turn][i / 2] = __ldca(record + kHeadDim + piece + i);
        }
      } else {
        const uint8_t* record = s.entries.picked_record(p, tile, entry);
#pragma unroll
        for (int i = 0; i < 2 * kSlices; i += 2) {
          uint4* to = &s.pv.values.codes[half + i][(p.window_tiles + tile) * kTile + entry];
          cp_async<16>(to, record + 16 * (piece + i));
          scales[turn][i / 2] = __ldca(reinterpret_cast<const uint16_t*>(record + kHalfDim) + piece + i);
        }
      }
    });
  }

  __device__ __forceinline__ void store_factors(const Scales& scales) const {
    const unsigned entry = threadIdx.x % 128 / 2;
    for_value_tiles([&](int turn, int tile) {
      const bool in_window = turn * kWarpgroups < kWindowTiles && tile < p.window_tiles;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint32_t own = scales[turn][slice];
        const uint32_t both = in_window ? q8_factors(own * 0x10001) : q4_factors(widen_bytes(own, 0, 0, 1));
        for (int i = 0; i < 2; ++i) {
          const unsigned block = 4 * slice + threadIdx.x % 2 * 2 + i;
          s.pv.values.factors[tile][block][entry / 2 % 4][entry / 8][entry % 2] = both >> 16 * i;
        }
      }
    });
  }

  // Waits for the earlier kernels, and puts the queries and the block's tiles in place.
  //
  // Three dependent loads lead to a record, but most of what they read was written long before. So the block follows
  // whatever indices are there while it waits, and afterwards checks them alongside its loads of records.
  __device__ __forceinline__ void load(Scales& scales) {
    Indices<kLocators> guessed, actual;
    locate(guessed);
    if (tile < tiles) s.entries.prefetch(p, tile);
    cluster_sync_relaxed();  // a block must have started before others write to it
    pdl_wait();
    Queries<HEADS, kThreads / 32> queries(p, blockIdx.x, first_head);
    if (threadIdx.x < kLocators) actual.load_picks(p, blockIdx.x), actual.load_pages(p, guessed);
    fetch_tile();
    if (kEarlyValues) fetch_values(scales);
    if (__syncthreads_or(threadIdx.x < kLocators && actual.differ(guessed))) {
      cp_async_wait_all();
      locate(actual);
      fetch_tile();
      if (kEarlyValues) fetch_values(scales);
    }
    if (threadIdx.x == 0) {
      const int own_tiles = (tiles + BLOCKS - 1 - rank) / BLOCKS;
      s.maxima_in.arrive_expect_tx(tiles * sizeof(s.maxima[0]));
      s.weights_in.arrive_expect_tx(tiles * sizeof(s.sums[0]) + (tiles - own_tiles) * sizeof(Panel<HEADS>));
    }
    queries.store(s.qk.queries, s.entries);
    fence_async_proxy();
    cp_async_wait_all();
    __syncthreads();
  }

  // Sends a result of `reduce_entries` to every block. Lanes that hold the same one take different blocks.
  __device__ __forceinline__ void broadcast(float (&by_warp)[4][HEADS], float2 value, Mbarrier& done) const {
    float2* to = reinterpret_cast<float2*>(&by_warp[own_warp()][own_head(lane_g() % kGroups)]);
#pragma unroll
    for (int first = 0; first < BLOCKS; first += 8 / kGroups) {
      if (const int peer = first + lane_g() / kGroups; peer < BLOCKS) st_async(to, value, done, peer);
    }
  }

  __device__ __forceinline__ void score(Logits<HEADS>& logits) const {
    if (tile < p.window_tiles) gemm_qk<Q8Records>(logits, s.qk.queries, keys());
    else gemm_qk<Q4Records>(logits, s.qk.queries, keys());
    logits.mask(s.entries.seen(tile));
    broadcast(s.maxima[tile].by_warp, logits.warp_max(), s.maxima_in);
  }

  // Turns the warps' maxima for a head into the online softmax's maximum and rescaling for each tile.
  __device__ __forceinline__ void scan_maxima(int head) const {
    float best[kMaxTiles], row_max = kNoMax;
    s.maxima_in.wait(0);
#pragma unroll
    for (int i = 0; i < kMaxTiles; ++i) {
      const auto& by_warp = s.maxima[i].by_warp;
      best[i] = fmaxf(fmaxf(by_warp[0][head], by_warp[1][head]), fmaxf(by_warp[2][head], by_warp[3][head]));
    }
#pragma unroll
    for (int i = 0; i < kMaxTiles; ++i) {  // nothing reads those past the row's tiles
      s.maxima[i].rescale[head] = raise_max(row_max, best[i]);
      s.maxima[i].row_max[head] = row_max;
    }
  }

  __device__ __forceinline__ void share_weights(const Logits<HEADS>& logits) const {
    Panel<HEADS>& weights = s.pv.weights[tile];
    const auto row_max = [&](int group) { return read<float2>(&s.maxima[tile].row_max[own_head(group)]); };
    const float2 sum = logits.store_weights(weights, row_max);
    fence_async_proxy();
    named_barrier_sync(1 + warpgroup, 128);
    const unsigned peer = own_warp() + 4 * (threadIdx.x % 32);
    if (peer < BLOCKS && peer != rank) tma_copy_to_peer(weights, sizeof(weights), s.weights_in, peer);
    broadcast(s.sums[tile], sum, s.weights_in);
  }

  // A thread sums this feature of the block's and the next one, which is what a transposing load of Q4 codes gives it.
  __device__ __forceinline__ unsigned own_feature() const {
    return 64 * warpgroup + own_warp() / 2 * 32 + 4 * lane_g() + own_warp() % 2 * 2;
  }

  template <bool IN_WINDOW>
  __device__ __forceinline__ Operands unpack_values(int tile) const {
    const uint4* codes = s.pv.values.codes[own_feature() / 32];
    const auto& own_factors = s.pv.values.factors[tile][own_feature() / 16][lane_t()];
    const uint4 factors[2] = {read<uint4>(own_factors[0]), read<uint4>(own_factors[4])};
    uint2 pairs[8];  // for the entries 8i + 2t and the next
    if (IN_WINDOW) {
      const uint8_t* own = reinterpret_cast<const uint8_t*>(codes + 2 * (tile * kTile + 2 * lane_t()));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint8_t* at = own + own_feature() % 32 + i * 8 * 32;
        const uint4 four = Q8Records::pairs(read<uint16_t>(at), read<uint16_t>(at + 32), word(factors[i / 4], i % 4));
        pairs[i] = {four.x, four.y};
      }
    } else {
      const uint4* rows = codes + (p.window_tiles + tile) * kTile + threadIdx.x % 32;
      const uint4 nibbles[2] = {ldmatrix_trans(rows), ldmatrix_trans(rows + 32)};
      const unsigned turn = own_warp() % 2 ? 0 : 8;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t own = word(nibbles[i / 4], i % 4);
        pairs[i] = Q4Records::two_pairs(__funnelshift_l(own, own, turn), __funnelshift_l(own, own, turn - 6),
                                        word(factors[i / 4], i % 4));
      }
    }
    Operands a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.steps[i] = {pairs[2 * i].x, pairs[2 * i].y, pairs[2 * i + 1].x, pairs[2 * i + 1].y};
    return a;
  }

  __device__ __forceinline__ void gemm_pv(float (&acc)[HEADS / 2]) const {
    const auto rescale = [&](int tile) {
      scale_heads(acc, [&](int group) { return read<float2>(&s.maxima[tile].rescale[own_head(group)]); });
    };
    gemm<HEADS>(acc, s.pv.weights, 0, p.window_tiles, [&](int i) { return unpack_values<true>(i); }, rescale);
    gemm<HEADS>(acc, s.pv.weights, p.window_tiles, tiles, [&](int i) { return unpack_values<false>(i); }, rescale);
  }

  __device__ __forceinline__ void find_output_scale(int head) const {
    const float sink = p.sink[min(first_head + head, p.heads - 1)];
    float sums[4] = {};
#pragma unroll 2
    for (int i = 0; i < tiles; ++i) {
#pragma unroll
      for (int w = 0; w < 4; ++w) sums[w] = fmaf(sums[w], s.maxima[i].rescale[head], s.sums[i][w][head]);
    }
    const float row_sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    s.output_scales[head] = output_scale(s.maxima[tiles - 1].row_max[head], row_sum, sink);
  }

  __device__ __forceinline__ void store(float (&acc)[HEADS / 2]) const {
    const int feature = rank * 64 * kSlices + own_feature();
    const float2 angle = reinterpret_cast<const float2*>(s.entries.angles)[feature % kRopeDim / 2];
    bf16* out = p.out + (int64_t(blockIdx.x) * p.heads + first_head + own_head(0)) * kHeadDim + feature;
    scale_heads(acc, [&](int group) { return read<float2>(&s.output_scales[own_head(group)]); });
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, h = i % 2;
      uint32_t pair = pack_bf16(acc[4 * group + h], acc[4 * group + 2 + h]);
      if (feature >= kRopeStart) rotate(pair, angle.x, -angle.y);
      if (first_head + own_head(group) + h < p.heads) {
        *reinterpret_cast<uint32_t*>(out + (group * kGroup + h) * kHeadDim) = pair;
      }
    }
  }

  __device__ __forceinline__ void run() {
    const unsigned from_end = kThreads - 1 - threadIdx.x;  // the last warpgroup has the least to do
    Scales scales;
    Logits<HEADS> logits;
    load(scales);
    if (tile < tiles) score(logits);
    cluster_arrive_relaxed();
    if (kEarlyValues) store_factors(scales);
    cluster_wait();  // the memory of the queries and keys is now free in every block

    if (!kEarlyValues) fetch_values(scales);
    if (from_end < HEADS) scan_maxima(from_end);
    __syncthreads();
    if (tile < tiles) share_weights(logits);
    if (!kEarlyValues) store_factors(scales), cp_async_wait_all();
    __syncthreads();
    s.weights_in.wait(0);
    cluster_arrive_relaxed();

    float acc[HEADS / 2] = {};
    if (warpgroup < kSlices) gemm_pv(acc);
    else if (from_end < HEADS) find_output_scale(from_end);
    __syncthreads();
    if (warpgroup < kSlices) store(acc);
    cluster_wait();  // until every block has its weights, copies may be reading this one's
  }
};

// The grid is [rows, BLOCKS, shares of HEADS heads].
template <int HEADS, int BLOCKS>
__global__ void __launch_bounds__(Block<HEADS, BLOCKS>::kThreads, BLOCKS > 2 && HEADS < 64 ? 2 : 1)
    attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& s = *reinterpret_cast<typename Block<HEADS, BLOCKS>::Shared*>(memory);
  pdl_launch_dependents();
  if (threadIdx.x == 0) s.maxima_in.init(1), s.weights_in.init(1), fence_barrier_init();
  Block<HEADS, BLOCKS>{p, s}.run();
}

}  // namespace split
