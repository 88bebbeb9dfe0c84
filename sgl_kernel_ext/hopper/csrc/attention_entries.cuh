// What the attention kernels share: finding a row's records, and turning their codes into bfloat16.
//
// A tile is 64 entries, all from the window (newest first) or all picked. A row's tiles are located a segment at
// a time: the first has the window and MAX_PICKS picks, and each later one as many more picks.
#pragma once
#include "attention_math.cuh"
#include "launch.cuh"
#include "warp.cuh"

constexpr int kHeadDim = 512;
constexpr int kHalfDim = kHeadDim / 2;
constexpr int kRopeDim = 64;
constexpr int kRopeStart = kHeadDim - kRopeDim;
constexpr int kTile = 64;
constexpr int kQ8Bytes = kHeadDim + kHeadDim / 32;
constexpr int kQ4Bytes = kHeadDim / 2 + kHeadDim / 16;
// A mixed record is e4m3 codes, the features that rotate as bfloat16, and a scale for every 64 codes.
constexpr int kMixedScales = kRopeStart + 2 * kRopeDim, kMixedBytes = kMixedScales + 8;
constexpr bool kMixed = MIXED_RECORDS;  // for the window and the pool; else those are Q8 and Q4
constexpr bool kSegments = kMixed;      // whether a row may have several
constexpr int kWindowBytes = kMixed ? kMixedBytes : kQ8Bytes, kEntryBytes = kMixed ? kMixedBytes : kQ4Bytes;
constexpr int kWindowTiles = (MAX_WINDOW + kTile - 1) / kTile;
constexpr int kPickTiles = MAX_PICKS / kTile;
static_assert(MAX_PICKS % 256 == 0, "picks are located in whole rounds of a block's threads");

// Fetches 32 bytes into the L2 cache.
__device__ __forceinline__ void prefetch_sector(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

struct Params {
  const bf16* q;
  const float* sink;
  const float4* rope;
  const int* row_table;
  const uint8_t* fresh;
  const uint8_t* ring;
  const uint8_t* pool;
  const int* page_table;
  const int* picks;
  bf16* out;
  int64_t q_stride, field_stride, fresh_stride, ring_stride, page_table_stride, picks_stride;
  int rows, heads, window, window_tiles, ring_size, page_shift, top_k;
  int block_rows;  // if not 0, every row of a draft block of so many rows sees what the last one would
  unsigned positions, slots, pages_per_slot, pages;  // the sizes of `rope`, `page_table` and `pool`
  unsigned ratio;  // without `picks`, a row takes the entries that it sees at this ratio, up to `top_k`
  float q_eps;

  __device__ __forceinline__ unsigned field(int index, int row) const {
    return __ldcg(row_table + index * field_stride + row);
  }
  __device__ __forceinline__ const uint8_t* record(uint32_t entry) const {
    return pool + uint64_t(entry) * kEntryBytes;
  }
  __device__ __forceinline__ int q8_tiles() const { return kMixed ? 0 : window_tiles; }
};

// A thread's share, among THREADS, of the indices that lead to a row's records. They are clamped before use, so it is
// safe to read them before they have been written.
template <int THREADS>
struct Indices {
  static constexpr int kEach = kPickTiles * kTile / THREADS;
  unsigned position, slot, before, floor;
  int picks[kEach];  // or where there is none, the complement of an entry that the row sees
  unsigned pages[kEach];
  int segment, next_pick;  // the next segment's first

  __device__ __forceinline__ unsigned entry(int i) const { return max(picks[i], ~picks[i]); }

  __device__ __forceinline__ void load(const Params& p, int row, int wanted_segment) {
    load_picks(p, row, wanted_segment);
    load_pages(p, *this);
  }

  __device__ __forceinline__ void load_picks(const Params& p, int row, int wanted_segment) {
    position = p.field(0, row), slot = p.field(1, row), before = p.field(2, row), floor = p.field(4, row);
    segment = kSegments ? wanted_segment : 0;
    const auto pick = [&](int index) {
      const bool listed = index < p.top_k;
      const int picked = p.picks ? __ldcg(p.picks + row * p.picks_stride + (listed ? index : 0)) : -1;
      if (!listed) return ~max(picked, 0);
      return kSegments && !p.picks && (index + 1) * p.ratio <= position + 1 ? index : picked;
    };
#pragma unroll
    for (int i = 0; i < kEach; ++i) picks[i] = pick(segment * MAX_PICKS + i * THREADS + threadIdx.x % THREADS);
    next_pick = kSegments ? pick((segment + 1) * MAX_PICKS) : -1;
  }

  __device__ __forceinline__ void load_pages(const Params& p, const Indices& of) {
    const int* table = p.page_table + min(of.slot, p.slots - 1) * p.page_table_stride;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned page = of.entry(i) >> p.page_shift;
      pages[i] = p.top_k ? __ldcg(table + min(page, p.pages_per_slot - 1)) : 0;
    }
  }

  __device__ __forceinline__ bool differ(const Indices& other) const {
    unsigned bits = (position ^ other.position) | (slot ^ other.slot) | (before ^ other.before) | (floor ^ other.floor);
#pragma unroll
    for (int i = 0; i < kEach; ++i) bits |= (picks[i] ^ other.picks[i]) | (pages[i] ^ other.pages[i]);
    return bits | (next_pick ^ other.next_pick);
  }
};

// Where one segment's entries are, tile by tile: first the window's, then the picked ones. A tile's seen entries come
// first. The others repeat one that the row sees, and get the weight zero.
struct alignas(16) RowEntries {
  const uint8_t* recent[kWindowTiles][16][4];  // entry e of a tile is at [e % 16][e / 16]
  uint32_t picked[kPickTiles][16][4];          // the same, as indices into the pool
  float4 angles[kRopeDim / 4];
  uint8_t counts[kWindowTiles + kPickTiles + 1][2];  // the seen entries in each half of a tile
  bool first, last;                                  // among the row's segments

  // THREADS threads work together, and a barrier must follow.
  template <int THREADS>
  __device__ __forceinline__ void locate(const Params& p, int row, const Indices<THREADS>& at) {
    const unsigned thread = threadIdx.x % THREADS, slot = min(at.slot, p.slots - 1);
    const int window_tiles = at.segment ? 0 : p.window_tiles;
    unsigned position = min(at.position, p.positions - 1), before = min(at.before, row), floor = at.floor;
    const float4 own_angles = __ldcg(p.rope + position * (kRopeDim / 4) + thread % (kRopeDim / 4));
    if (p.block_rows) {
      before = p.block_rows - 1, floor = 0;
      const unsigned ahead = before - unsigned(row) % p.block_rows;
      position += ahead, row += ahead;
    }
#pragma unroll 1
    for (unsigned done = 0; done < window_tiles * kTile; done += THREADS) {  // so warps provably stay converged
      const unsigned entry = done + thread;
      const bool seen = entry < p.window && entry <= position - floor;
      const unsigned back = seen ? entry : 0, seen_by_warp = __popc(__ballot_sync(ALL_LANES, seen));
      if (entry >= window_tiles * kTile) continue;
      const uint8_t* older = p.ring + slot * p.ring_stride + (position - back) % p.ring_size * kWindowBytes;
      recent[entry / kTile][entry % 16][entry / 16 % 4] =
          back > before ? older : p.fresh + (row - back) * p.fresh_stride;
      count(entry) = seen_by_warp;
    }
#pragma unroll
    for (int i = 0; i < at.kEach; ++i) {
      const unsigned entry = thread + i * THREADS, within = at.entry(i) & ((1 << p.page_shift) - 1);
      picked[entry / kTile][entry % 16][entry / 16 % 4] = min(at.pages[i], p.pages - 1) << p.page_shift | within;
      count(window_tiles * kTile + entry) = __popc(__ballot_sync(ALL_LANES, at.picks[i] >= 0));
    }
    if (thread < kRopeDim / 4) angles[thread] = own_angles;
    if (thread == 0) counts[window_tiles + kPickTiles][0] = 0;
    if (kSegments && thread == 0) first = at.segment == 0, last = at.next_pick < 0;
  }

  __device__ __forceinline__ bool continues() const { return kSegments && !last; }
  __device__ __forceinline__ int window_tiles(const Params& p) const { return !kSegments || first ? p.window_tiles : 0; }

  // For a whole warp.
  __device__ __forceinline__ int count_tiles(const Params& p) const {
    const int tile = window_tiles(p) + min(threadIdx.x % 32, kPickTiles);
    return window_tiles(p) + __popc(__ballot_sync(ALL_LANES, counts[tile][0]));
  }

  __device__ __forceinline__ int seen(int tile) const { return counts[tile][0] + counts[tile][1]; }

  __device__ __forceinline__ const uint8_t* window_record(int tile, unsigned entry) const {
    return recent[tile][entry % 16][entry / 16];
  }

  __device__ __forceinline__ const uint8_t* picked_record(const Params& p, int tile, unsigned entry) const {
    return p.record(picked[tile - window_tiles(p)][entry % 16][entry / 16]);
  }

  __device__ __forceinline__ const uint8_t* record(const Params& p, int tile, unsigned entry) const {
    return tile < window_tiles(p) ? window_record(tile, entry) : picked_record(p, tile, entry);
  }

  // A warpgroup fetches a tile's records into the L2 cache, with a request for each line.
  __device__ __forceinline__ void prefetch(const Params& p, int tile) const {
    const uint8_t* own = record(p, tile, threadIdx.x % 128 / 2);
    const int bytes = tile < p.q8_tiles() ? kQ8Bytes : kEntryBytes;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int byte = threadIdx.x % 2 * 128 + 256 * i;
      if (byte < bytes + 112) prefetch_sector(own + min(byte, bytes - 1));
    }
  }

 private:
  __device__ __forceinline__ uint8_t& count(unsigned entry) { return counts[entry / kTile][entry / 32 % 2]; }
};

__device__ __forceinline__ uint32_t word(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Two of the eight bytes in (a, b), each sign-extended to 16 bits.
__device__ __forceinline__ uint32_t widen_bytes(uint32_t a, uint32_t b, int low, int high) {
  return permute(a, b, 0x8080 | low * 0x11 | high * 0x1100);
}

// The same bytes as e4m3 codes, moved into a pair of bfloat16.
__device__ __forceinline__ uint32_t e4m3_bits(uint32_t a, uint32_t b, int low, int high) {
  return widen_bytes(a, b, low, high) << 4 & 0x87F087F0;
}

constexpr uint32_t kE2M1Bits = 0x81C081C0;  // where a pair of bfloat16 takes two e2m1 codes

// What turns such bits into values over kValueUnit, under two Q8 scales in the halves of a word.
__device__ __forceinline__ uint32_t q8_factors(uint32_t scales) { return (scales + (120 - 32) * 0x10001) << 7; }

constexpr uint32_t kKeptFactors = (127 - 32) * 0x00800080;  // the same for values that are bfloat16 already

// The same for two Q4 scales, which are e4m3.
__device__ __forceinline__ uint32_t q4_factors(uint32_t scales) {
  constexpr uint32_t kTwoTo120 = (127 + 120) * 0x00800080, kTwoTo94 = (127 + 126 - 32) * 0x00800080;
  return mul_bf16x2(mul_bf16x2(scales << 4 & 0x07F007F0, kTwoTo120), kTwoTo94);
}
