// Attention for few rows. A cluster takes 16 heads of one row: its blocks share out the row's tiles, and
// then merge their sums through each other's shared memory.
#pragma once
#include "attention_entries.cuh"

namespace split {

constexpr int kHeads = 16;
constexpr int kThreads = 256;
constexpr int kMaxBlocks = 10;
constexpr int kPadded = kTile + 8;  // keeps the rows of a [heads, entries] array in different banks

struct Shared {
  union {
    HalfTile tile[2];
    float4 inbox[2 * sizeof(HalfTile) / sizeof(float4)];  // once the cluster is done with its tiles
  };
  float logits[4][kHeads][kPadded];  // summed over a quarter of the features each
  bf16 weights[kHeads][kPadded];
  float4 softmax[kMaxBlocks][kHeads];  // every block's row_max and row_sum
  float rescale[kHeads];
  float sink[kHeads];
  RowEntries entries;
  Mbarrier delivered;
};

// The first blocks of a cluster each merge the features of some warps.
template <int BLOCKS>
struct Mail {
  static constexpr int kOwners = BLOCKS >= 8 ? 8 : BLOCKS >= 4 ? 4 : BLOCKS >= 2 ? 2 : 1;
  static constexpr int kPieces = 16 / kOwners;  // of each owner

  // Where 8 features of a head lie: four in this place, and four 32 further on.
  static __device__ __forceinline__ float4* place(Shared& s, int sender, int piece, int upper_heads, int lane) {
    return s.inbox + ((sender * 2 + upper_heads) * kPieces + piece) * 64 + lane;
  }

  static __device__ __forceinline__ int bytes(int heads) {
    return BLOCKS * (kHeads + (heads > 8 ? 2 : 1) * kPieces * 64) * sizeof(float4);
  }

  static __device__ __forceinline__ void send(Shared& s, float4* to, float4 value, int owner) {
    if (BLOCKS == 1) *to = value;
    if (BLOCKS > 1) st_async(to, value, s.delivered, owner);
  }
};

// A warp's part in the MMAs. It scores 32 entries over 4 pieces, and sums 2 pieces over all entries.
struct Warp {
  uint4 queries[4][2];       // [panel, pair of pieces]
  float sums[2][4][4] = {};  // [piece, panel, value]
  const unsigned index = threadIdx.x / 32, lane = threadIdx.x % 32;

  // Rows of the MMA beyond `heads` repeat the last.
  __device__ __forceinline__ void load_queries(const Params& p, int first_head, int heads,
                                               uint4 (&pieces)[4][2]) const {
    const bf16* q = p.q + blockIdx.x * p.q_stride;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const unsigned head = first_head + min(8 * h + lane / 4, heads - 1);
      const uint4* own = reinterpret_cast<const uint4*>(q) + (head * kHeadDim / 8 + index / 2 * 16 + lane % 4);
#pragma unroll
      for (int c = 0; c < 4; ++c) pieces[c][h] = __ldca(own + 4 * c);
    }
  }

  __device__ __forceinline__ void keep_queries(const Shared& s, uint4 (&pieces)[4][2]) {
    if (index / 2 == 3) {
      const float4* angles = s.entries.angles + lane % 4 * 2;
      rotate(pieces[2], angles[0], angles[1], 1.0f);
      rotate(pieces[3], angles[8], angles[9], 1.0f);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) queries[i / 2][i % 2] = query_operand(pieces[i % 2 * 2], pieces[i % 2 * 2 + 1], i / 2);
  }

  __device__ __forceinline__ void score(Shared& s) const {
    const unsigned quarter = index / 2, first = index % 2 * 32;
    const int offset = swizzled(first + lane % 8, quarter % 2 * 64 + lane / 8 * 16);
    float logits[4][4] = {};
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint4 keys = ldmatrix(s.tile[quarter / 2][panel] + offset + n * 8 * 128);
        mma_bf16(logits[n], queries[panel][0], keys.x, keys.y);
        mma_bf16(logits[n], queries[panel][1], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = i / 2, h = i % 2;
      float* to = &s.logits[quarter][8 * h + lane / 4][first + 8 * n + lane % 4 * 2];
      *reinterpret_cast<float2*>(to) = {logits[n][2 * h], logits[n][2 * h + 1]};
    }
  }

  __device__ __forceinline__ void sum(const Shared& s) {
    const float rescale[2] = {s.rescale[lane / 4], s.rescale[lane / 4 + 8]};
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i / 16][i / 4 % 4][i % 4] *= rescale[i / 2 % 2];
    const int offset = swizzled(lane % 16, index % 4 * 32 + lane / 16 * 16);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 weights = ldmatrix(&s.weights[lane % 16][16 * step + lane / 16 * 8]);
#pragma unroll
      for (int panel = 0; panel < 4; ++panel) {
        const uint4 values = ldmatrix_trans(s.tile[index / 4][panel] + offset + step * 16 * 128);
        mma_bf16(sums[0][panel], weights, values.x, values.y);
        mma_bf16(sums[1][panel], weights, values.z, values.w);
      }
    }
  }

  template <int BLOCKS>
  __device__ __forceinline__ void send(Shared& s, int rank, int heads) const {
    using M = Mail<BLOCKS>;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int h = i / 4, c = i / 2 % 2, part = i % 2;
      if (8 * h >= heads) break;
      const float *low = sums[c][2 * part] + 2 * h, *high = sums[c][2 * part + 1] + 2 * h;
      float4* to = M::place(s, rank, 2 * index % M::kPieces + c, h, lane) + 32 * part;
      M::send(s, to, {low[0], low[1], high[0], high[1]}, 2 * index / M::kPieces);
    }
  }
};

// The online softmax. 16 threads share a head, and each takes 4 entries of every tile.
struct Softmax {
  float row_max = kNoMax, row_sum = 0;
  const unsigned head = threadIdx.x / 16, first = threadIdx.x % 16 * 4;

  __device__ __forceinline__ void online_softmax(Shared& s, int seen) {
    float x[4] = {}, best = -INFINITY;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float4 part = *reinterpret_cast<const float4*>(&s.logits[quarter][head][first]);
      x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = int(first) + i < seen ? x[i] * kLogitScale : -INFINITY, best = fmaxf(best, x[i]);
#pragma unroll
    for (int apart = 1; apart < 16; apart *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, apart));
    const float risen = fmaxf(row_max, best), rescale = exp2_approx(row_max - risen);
    row_max = risen;
    row_sum *= rescale;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = exp2_approx(x[i] - row_max), row_sum += x[i];
    *reinterpret_cast<uint2*>(&s.weights[head][first]) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
    if (first == 0) s.rescale[head] = rescale;
  }

  template <int BLOCKS>
  __device__ __forceinline__ void send(Shared& s, int rank) {
#pragma unroll
    for (int apart = 1; apart < 16; apart *= 2) row_sum += __shfl_xor_sync(ALL_LANES, row_sum, apart);
    const int owner = threadIdx.x % 16;
    if (owner < Mail<BLOCKS>::kOwners) Mail<BLOCKS>::send(s, &s.softmax[rank][head], {row_max, row_sum}, owner);
  }
};

// The result for 8 features of a head, from every block's sums.
template <int BLOCKS>
__device__ __forceinline__ uint4 merge(Shared& s, int piece, int head, int feature) {
  float row_max = kNoMax, row_sum = 0, sums[8] = {};
#pragma unroll
  for (int sender = 0; sender < BLOCKS; ++sender) row_max = fmaxf(row_max, s.softmax[sender][head].x);
#pragma unroll
  for (int sender = 0; sender < BLOCKS; ++sender) {
    const float4* from = Mail<BLOCKS>::place(s, sender, piece, head / 8, threadIdx.x % 32);
    const float4 low = from[0], high = from[32];
    const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float share = exp2_approx(s.softmax[sender][head].x - row_max);
    row_sum += share * s.softmax[sender][head].y;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += share * values[i];
  }
  const float f = output_scale(row_max, row_sum, s.sink[head]);
  uint4 result = {pack_bf16(sums[0] * f, sums[1] * f), pack_bf16(sums[2] * f, sums[3] * f),
                  pack_bf16(sums[4] * f, sums[5] * f), pack_bf16(sums[6] * f, sums[7] * f)};
  if (feature >= kRopeStart) {
    const float4* angles = s.entries.angles + (feature - kRopeStart) / 4;
    rotate(result.x, result.y, angles[0], -1.0f);
    rotate(result.z, result.w, angles[1], -1.0f);
  }
  return result;
}

__device__ __forceinline__ void unpack_recent(Shared& s, int tile) {
  Q8Piece pieces[4];
  load_recent(pieces, s.entries, tile, threadIdx.x / 128);
  unpack(pieces, s.tile[threadIdx.x / 128]);
}

__device__ __forceinline__ void unpack_first_tile(const Params& p, Shared& s, int tiles) {
  const int tile = blockIdx.y, half = threadIdx.x / 128;
  if (tile < p.window_tiles) {
    unpack_recent(s, tile);
  } else if (tile < tiles) {
    Q4Piece pieces[4];
    load_picked(pieces, p, own_picks(p, s.entries, tile), half);
    unpack(pieces, s.tile[half]);
  }
}

__device__ __forceinline__ int locate(const Params& p, Shared& s, Indices<kThreads>& indices) {
  indices.load(p, blockIdx.x);
  s.entries.locate(p, blockIdx.x, indices);
  __syncthreads();
  return s.entries.count_tiles(p);
}

// Waits for the earlier kernels, puts the queries and the block's first tile in place, and counts the row's tiles.
//
// Three loads in a row lead to a record, but most of what they read was written long before. So the block follows
// whatever indices are there while it waits, and afterwards checks them alongside its first loads of records.
template <int BLOCKS>
__device__ __forceinline__ int begin(const Params& p, Shared& s, Warp& warp, int first_head, int heads) {
  Indices<kThreads> guessed, actual;
  int tiles = locate(p, s, guessed);
  if (BLOCKS > 1) s.entries.prefetch<kThreads>(p, blockIdx.y, tiles, BLOCKS);
  pdl_wait();
  uint4 queries[4][2];
  warp.load_queries(p, first_head, heads, queries);
  actual.load_picks(p, blockIdx.x);
  actual.load_pages(p, guessed);
  unpack_first_tile(p, s, tiles);
  if (__syncthreads_or(actual.differ(guessed))) {
    tiles = locate(p, s, actual);
    unpack_first_tile(p, s, tiles);
    __syncthreads();
  }
  warp.keep_queries(s, queries);
  return tiles;
}

// Runs through every `step`th tile from the block's first. The next picked records load while a tile is multiplied.
__device__ __forceinline__ void attend_tiles(const Params& p, Shared& s, Warp& warp, Softmax& softmax, int tiles,
                                             int step) {
  const int half = threadIdx.x / 128;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < tiles; tile += step) {
    const int next = tile + step;
    Q4Piece picked[4];
    if (next >= p.window_tiles && next < tiles) load_picked(picked, p, own_picks(p, s.entries, next), half);
    warp.score(s);
    __syncthreads();
    softmax.online_softmax(s, s.entries.seen(tile));
    __syncthreads();
    warp.sum(s);
    if (next >= tiles) return;
    __syncthreads();
    next < p.window_tiles ? unpack_recent(s, next) : unpack(picked, s.tile[half]);
    __syncthreads();
  }
}

// The grid is [rows, BLOCKS, groups of kHeads heads].
template <int BLOCKS>
__global__ void __launch_bounds__(kThreads, 2) attend(const __grid_constant__ Params p) {
  using M = Mail<BLOCKS>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const int row = blockIdx.x, rank = blockIdx.y;
  const int first_head = blockIdx.z * kHeads, heads = min(kHeads, p.heads - first_head);
  pdl_launch_dependents();
  if (threadIdx.x < heads) s.sink[threadIdx.x] = p.sink[first_head + threadIdx.x];
  if (BLOCKS > 1 && threadIdx.x == 0) {
    s.delivered.init(1);
    s.delivered.arrive_expect_tx(M::bytes(heads));
    fence_barrier_init();
  }
  Warp warp;
  Softmax softmax;
  const int tiles = begin<BLOCKS>(p, s, warp, first_head, heads);
  attend_tiles(p, s, warp, softmax, tiles, BLOCKS);

  // The tiles' reads are complete, so the barrier need not order memory.
  BLOCKS > 1 ? cluster_sync_relaxed() : __syncthreads();
  warp.send<BLOCKS>(s, rank, heads);
  softmax.send<BLOCKS>(s, rank);
  if (rank >= M::kOwners) return;
  BLOCKS > 1 ? s.delivered.wait(0) : __syncthreads();
  for (unsigned i = warp.index; i < (heads > 8 ? 2 : 1) * M::kPieces; i += kThreads / 32) {
    const int piece = i % M::kPieces, head = i / M::kPieces * 8 + warp.lane / 4;
    const int feature = (rank * M::kPieces + piece) * 32 + warp.lane % 4 * 8;
    bf16* out = p.out + (int64_t(row) * p.heads + first_head + head) * kHeadDim + feature;
    if (head < heads) *reinterpret_cast<uint4*>(out) = merge<BLOCKS>(s, piece, head, feature);
  }
}

}  // namespace split
