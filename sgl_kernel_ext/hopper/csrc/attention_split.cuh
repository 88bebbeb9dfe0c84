// Attention for few rows. A cluster takes HEADS heads of one row. Its blocks split QK by tiles, exchange their maxima
// and then their weights through distributed shared memory, and split PV by features. So no sum is split.
//
// A block's first warpgroups each score a tile. Meanwhile the others each fetch a slice of 64 features of every entry.
// A row of several segments goes through all of that for each in turn.
#pragma once
#include "attention_slices.cuh"

namespace split {

template <int HEADS, int BLOCKS>
struct Block {
  static constexpr int kGroups = HEADS / kGroup;
  static constexpr int kOwnTiles = (kMaxTiles + BLOCKS - 1) / BLOCKS, kSlices = kPanels / BLOCKS;
  static constexpr int kQKThreads = 128 * kOwnTiles, kThreads = kQKThreads + 128 * kSlices;
  static constexpr int kQ8Tiles = kMixed ? 0 : (kWindowTiles + BLOCKS - 1) / BLOCKS;
  static constexpr int kLocators = 256;  // threads
  static constexpr int kQKBarrier = 1, kWarpgroupBarriers = 2;

  __host__ __device__ static constexpr int keys_offset(int warpgroup) {
    const int wide = warpgroup < kQ8Tiles ? warpgroup : kQ8Tiles;
    return 8 * (wide * Q8Records::kPitch + (warpgroup - wide) * EntryRecords::kPitch);
  }

  struct Keys {
    Panel<HEADS> queries[kPanels];
    uint8_t keys[keys_offset(kOwnTiles)];
  };

  struct Shared {
    union {
      Keys qk;
      Panel<HEADS> weights[kMaxTiles];
    };
    Slice slices[kSlices];
    union {
      float by_warp[4][HEADS];
      struct {
        float row_max[HEADS], rescale[HEADS];
      };
    } maxima[kMaxTiles];
    float sums[kMaxTiles][4][HEADS];  // by warp
    float earlier_max[HEADS], earlier_sums[4][HEADS];  // the online softmax after the segments so far
    float output_scales[HEADS];
    uint32_t norms[HEADS];
    RowEntries entries;
    Mbarrier maxima_in, weights_in;
  };

  const Params& p;
  Shared& s;
  const unsigned rank = blockIdx.y, first_head = blockIdx.z * HEADS;
  const unsigned warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  const int tile = tile_of(warpgroup);
  int tiles = 0, segment = 0;

  // The blocks with the least to load are the first to get a further tile: Q8 tiles are large and come first, while
  // of mixed records the last block has the largest slice.
  __device__ __forceinline__ int tile_of(int scorer) const {
    return BLOCKS * scorer + (scorer && !kMixed ? BLOCKS - 1 - rank : rank);
  }

  __device__ __forceinline__ bool scores() const { return warpgroup < kOwnTiles && tile < tiles; }
  __device__ __forceinline__ uint8_t* keys() const { return s.qk.keys + keys_offset(warpgroup); }
  __device__ __forceinline__ Slice& slice() const { return s.slices[warpgroup - kOwnTiles]; }
  __device__ __forceinline__ unsigned panel() const { return rank * kSlices + warpgroup - kOwnTiles; }

  __device__ __forceinline__ void locate(Indices<kLocators>& indices) {
    if (threadIdx.x < kLocators) indices.load(p, blockIdx.x, segment), s.entries.locate(p, blockIdx.x, indices);
    __syncthreads();
    tiles = s.entries.count_tiles(p);
  }

  __device__ __forceinline__ void fetch_tile() const {
    if (tile < p.q8_tiles()) fetch_keys<Q8Records>(p, s.entries, tile, keys());
    else fetch_keys<EntryRecords>(p, s.entries, tile, keys());
  }

  // Waits for the earlier kernels, and starts to load the queries and the block's tiles.
  //
  // Three dependent loads lead to a record, but most of what they read was written long before. So the block follows
  // whatever indices are there while it waits, and afterwards checks them alongside its loads of records.
  __device__ __forceinline__ void begin(Queries<HEADS, kQKThreads / 32>& queries) {
    Indices<kLocators> guessed, actual;
    locate(guessed);
    if (scores()) s.entries.prefetch(p, tile);
    cluster_sync_relaxed();  // a block must have started before others write to it
    pdl_wait();
    if (threadIdx.x < kLocators) actual.load_picks(p, blockIdx.x, 0), actual.load_pages(p, guessed);
    if (warpgroup < kOwnTiles) queries.load(p, blockIdx.x, first_head);
    else if (warpgroup == kOwnTiles) find_norms(p, blockIdx.x, first_head, s.norms);
    if (scores()) fetch_tile();
    if (__syncthreads_or(threadIdx.x < kLocators && actual.differ(guessed))) {
      cp_async_wait_all();
      locate(actual);
      if (scores()) fetch_tile();
    }
  }

  // The same for the next segment. The weights have taken the place of the queries.
  __device__ __forceinline__ void resume(Queries<HEADS, kQKThreads / 32>& queries) {
    cluster_wait();
    cluster_sync();  // every block is done with this segment's maxima and weights
    ++segment;
    if (warpgroup < kOwnTiles) queries.load(p, blockIdx.x, first_head);
    Indices<kLocators> indices;
    locate(indices);
    if (scores()) fetch_tile();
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
    if (tile < p.q8_tiles()) gemm_qk<Q8Records>(logits, s.qk.queries, keys());
    else gemm_qk<EntryRecords>(logits, s.qk.queries, keys());
    logits.mask(s.entries.seen(tile));
    broadcast(s.maxima[tile].by_warp, logits.warp_max(), s.maxima_in);
  }

  // Turns the warps' maxima for a head into the online softmax's maximum and rescaling for each tile.
  __device__ __forceinline__ void scan_maxima(int head) const {
    float best[kMaxTiles], row_max = segment ? s.earlier_max[head] : kNoMax;
    s.maxima_in.wait(segment % 2);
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
    Panel<HEADS>& weights = s.weights[tile];
    const auto row_max = [&](int group) { return read<float2>(&s.maxima[tile].row_max[own_head(group)]); };
    const float2 sum = logits.store_weights(weights, row_max);
    fence_async_proxy();
    named_barrier_sync(kWarpgroupBarriers + warpgroup, 128);
    const unsigned peer = own_warp() + 4 * (threadIdx.x % 32);
    if (peer < BLOCKS && peer != rank) tma_copy_to_peer(weights, sizeof(weights), s.weights_in, peer);
    broadcast(s.sums[tile], sum, s.weights_in);
  }

  __device__ __forceinline__ void gemm_pv(float (&acc)[HEADS / 2]) const {
    const auto rescale = [&](int tile) {
      scale_heads(acc, [&](int group) { return read<float2>(&s.maxima[tile].rescale[own_head(group)]); });
    };
    slice().for_each_run(p, tiles, panel(), [&](int first, int end, auto unpack) {
      gemm<HEADS>(acc, s.weights, first, end, unpack, rescale);
    });
  }

  __device__ __forceinline__ void find_output_scale(int head) const {
    const float sink = p.sink[min(first_head + head, p.heads - 1)], row_max = s.maxima[tiles - 1].row_max[head];
    float sums[4];
    for (int w = 0; w < 4; ++w) sums[w] = segment ? s.earlier_sums[w][head] : 0;
#pragma unroll 2
    for (int i = 0; i < tiles; ++i) {
#pragma unroll
      for (int w = 0; w < 4; ++w) sums[w] = fmaf(sums[w], s.maxima[i].rescale[head], s.sums[i][w][head]);
    }
    s.output_scales[head] = output_scale(row_max, (sums[0] + sums[1]) + (sums[2] + sums[3]), sink);
    if (!kSegments) return;
    s.earlier_max[head] = row_max;
    for (int w = 0; w < 4; ++w) s.earlier_sums[w][head] = sums[w];
  }

  __device__ __forceinline__ void store(float (&acc)[HEADS / 2]) const {
    const int feature = 64 * panel() + own_feature();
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

  // For the QK warpgroups: from the queries to every block's weights.
  __device__ __forceinline__ void make_weights(Queries<HEADS, kQKThreads / 32>& queries) const {
    const unsigned from_end = kQKThreads - 1 - threadIdx.x;  // the last warpgroup seldom has a tile
    if (from_end == 0) {
      int other_tiles = tiles;
      for (int scorer = 0; scorer < kOwnTiles; ++scorer) other_tiles -= tile_of(scorer) < tiles;
      s.maxima_in.arrive_expect_tx(tiles * sizeof(s.maxima[0]));
      s.weights_in.arrive_expect_tx(tiles * sizeof(s.sums[0]) + other_tiles * sizeof(Panel<HEADS>));
    }
    queries.store(s.qk.queries, s.entries, s.norms);
    if (uses_wgmma(HEADS)) fence_async_proxy();
    cp_async_wait_all();
    named_barrier_sync(kQKBarrier, kQKThreads);
    Logits<HEADS> logits;
    if (scores()) score(logits);
    cluster_arrive_relaxed();
    if (from_end < HEADS) scan_maxima(from_end);
    named_barrier_sync(kQKBarrier, kQKThreads);
    cluster_wait();  // the memory of the queries and keys is now free in every block
    if (scores()) share_weights(logits);
  }

  __device__ __forceinline__ void run() {
    Queries<HEADS, kQKThreads / 32> queries;
    float acc[HEADS / 2] = {};
    for (begin(queries);; resume(queries)) {
      if (warpgroup < kOwnTiles) {
        make_weights(queries);
      } else {
        cluster_arrive_relaxed();
        slice().fetch(p, s.entries, tiles, panel());
        cp_async_wait_all();
        cluster_wait();
      }
      __syncthreads();
      s.weights_in.wait(segment % 2);
      cluster_arrive_relaxed();
      if (warpgroup >= kOwnTiles) gemm_pv(acc);
      else if (threadIdx.x < HEADS) find_output_scale(threadIdx.x);
      if (!s.entries.continues()) break;
    }
    cluster_wait();  // until every block has its weights, copies may be reading this one's
    __syncthreads();
    if (warpgroup >= kOwnTiles) store(acc);
  }
};

// The grid is [rows, BLOCKS, shares of HEADS heads].
template <int HEADS, int BLOCKS>
__global__ void __launch_bounds__(Block<HEADS, BLOCKS>::kThreads, 1) attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& s = *reinterpret_cast<typename Block<HEADS, BLOCKS>::Shared*>(memory);
  pdl_launch_dependents();
  if (threadIdx.x == 0) s.maxima_in.init(1), s.weights_in.init(1), fence_barrier_init();
  Block<HEADS, BLOCKS>{p, s}.run();
}

}  // namespace split
