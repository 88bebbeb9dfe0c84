// What the attention kernels share: finding a row's records, and turning their codes into bfloat16.
//
// A tile is 64 entries, all from the window (newest first) or all picked.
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
constexpr int kWindowTiles = (MAX_WINDOW + kTile - 1) / kTile;
constexpr int kPickTiles = (MAX_PICKS + 255) / 256 * 256 / kTile;  // whole rounds of a block's threads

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

  __device__ __forceinline__ unsigned field(int index, int row) const {
    return __ldcg(row_table + index * field_stride + row);
  }
  __device__ __forceinline__ const uint8_t* record(uint32_t entry) const { return pool + uint64_t(entry) * kQ4Bytes; }
};

// A thread's share, among THREADS, of the indices that lead to a row's records. They are clamped before use, so it is
// safe to read them before they have been written.
template <int THREADS>
struct Indices {
  static constexpr int kEach = kPickTiles * kTile / THREADS;
  unsigned position, slot, before, floor;
  int picks[kEach];
  unsigned pages[kEach];

  __device__ __forceinline__ void load(const Params& p, int row) {
    load_picks(p, row);
    load_pages(p, *this);
  }

  __device__ __forceinline__ void load_picks(const Params& p, int row) {
    const int thread = threadIdx.x % THREADS;
    position = p.field(0, row), slot = p.field(1, row), before = p.field(2, row), floor = p.field(4, row);
    const int* own = p.picks + row * p.picks_stride + thread;
#pragma unroll
    for (int i = 0; i < kEach; ++i) picks[i] = thread < p.top_k - i * THREADS ? __ldcg(own + i * THREADS) : -1;
  }

  __device__ __forceinline__ void load_pages(const Params& p, const Indices& of) {
    const int* table = p.page_table + min(of.slot, p.slots - 1) * p.page_table_stride;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned page = max(of.picks[i], 0) >> p.page_shift;
      pages[i] = p.top_k ? __ldcg(table + min(page, p.pages_per_slot - 1)) : 0;
    }
  }

  __device__ __forceinline__ bool differ(const Indices& other) const {
    unsigned bits = (position ^ other.position) | (slot ^ other.slot) | (before ^ other.before) | (floor ^ other.floor);
#pragma unroll
    for (int i = 0; i < kEach; ++i) bits |= (picks[i] ^ other.picks[i]) | (pages[i] ^ other.pages[i]);
    return bits;
  }
};

// Where one row's entries are, tile by tile: first the window's, then the picked ones. A tile's seen entries come
// first. The others repeat a record of the row's own sequence, and get the weight zero.
struct alignas(16) RowEntries {
  const uint8_t* recent[kWindowTiles][16][4];  // entry e of a tile is at [e % 16][e / 16]
  uint32_t picked[kPickTiles][16][4];          // the same, as indices into the pool
  float4 angles[kRopeDim / 4];
  uint8_t counts[kWindowTiles + kPickTiles + 1][2];  // the seen entries in each half of a tile

  // THREADS threads work together, and a barrier must follow.
  template <int THREADS>
  __device__ __forceinline__ void locate(const Params& p, int row, const Indices<THREADS>& at) {
    const unsigned thread = threadIdx.x % THREADS, slot = min(at.slot, p.slots - 1);
    unsigned position = min(at.position, p.positions - 1), before = min(at.before, row), floor = at.floor;
    const float4 own_angles = __ldcg(p.rope + position * (kRopeDim / 4) + thread % (kRopeDim / 4));
    if (p.block_rows) {
      before = p.block_rows - 1, floor = 0;
      const unsigned ahead = before - unsigned(row) % p.block_rows;
      position += ahead, row += ahead;
    }
#pragma unroll 1
    for (unsigned entry = thread; entry < p.window_tiles * kTile; entry += THREADS) {
      const bool seen = entry < p.window && entry <= position - floor;
      const unsigned back = seen ? entry : 0;
      const uint8_t* older = p.ring + slot * p.ring_stride + (position - back) % p.ring_size * kQ8Bytes;
      recent[entry / kTile][entry % 16][entry / 16 % 4] =
          back > before ? older : p.fresh + (row - back) * p.fresh_stride;
      count(entry, seen);
    }
#pragma unroll
    for (int i = 0; i < at.kEach; ++i) {
      const unsigned entry = thread + i * THREADS, within = max(at.picks[i], 0) & ((1 << p.page_shift) - 1);
      picked[entry / kTile][entry % 16][entry / 16 % 4] = min(at.pages[i], p.pages - 1) << p.page_shift | within;
      count(p.window_tiles * kTile + entry, at.picks[i] >= 0);
    }
    if (thread < kRopeDim / 4) angles[thread] = own_angles;
    if (thread == 0) counts[p.window_tiles + kPickTiles][0] = 0;
  }

  // For a whole warp.
  __device__ __forceinline__ int count_tiles(const Params& p) const {
    const int tile = p.window_tiles + min(threadIdx.x % 32, kPickTiles);
    return p.window_tiles + __popc(__ballot_sync(ALL_LANES, counts[tile][0]));
  }

  __device__ __forceinline__ int seen(int tile) const { return counts[tile][0] + counts[tile][1]; }

  __device__ __forceinline__ const uint8_t* window_record(int tile, unsigned entry) const {
    return recent[tile][entry % 16][entry / 16];
  }

  __device__ __forceinline__ const uint8_t* picked_record(const Params& p, int tile, unsigned entry) const {
    return p.record(picked[tile - p.window_tiles][entry % 16][entry / 16]);
  }

  // A warpgroup fetches a tile's records into the L2 cache.
  __device__ __forceinline__ void prefetch(const Params& p, int tile) const {
    const unsigned entry = threadIdx.x % 128 / 2;
    const bool in_window = tile < p.window_tiles;
    const uint8_t* record = in_window ? window_record(tile, entry) : picked_record(p, tile, entry);
#pragma unroll 1
    for (int byte = threadIdx.x % 2 * 32; byte < (in_window ? kQ8Bytes : kQ4Bytes); byte += 64) {
      prefetch_sector(record + byte);
    }
  }

 private:
  __device__ __forceinline__ void count(unsigned entry, bool seen) {
    counts[entry / kTile][entry / 32 % 2] = __popc(__ballot_sync(ALL_LANES, seen));
  }
};

__device__ __forceinline__ uint32_t word(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

__device__ __forceinline__ uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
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

// The same for two Q4 scales, which are e4m3.
__device__ __forceinline__ uint32_t q4_factors(uint32_t scales) {
  constexpr uint32_t kTwoTo120 = (127 + 120) * 0x00800080, kTwoTo94 = (127 + 126 - 32) * 0x00800080;
  return mul_bf16x2(mul_bf16x2(scales << 4 & 0x07F007F0, kTwoTo120), kTwoTo94);
}
