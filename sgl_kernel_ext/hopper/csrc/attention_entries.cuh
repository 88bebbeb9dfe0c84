// What the attention kernels share: finding a row's records, and unpacking them into bfloat16.
//
// A tile is 64 entries, all from the window or all picked. Unpacked into shared memory, each half of its 512 features
// is four swizzled panels [64 entries, 64 features], in a shuffled order: a half is 8 pieces of 32 features, and pair
// 4t + j of piece c lies in panel j as pair t of the 16-byte chunk c. Sums over features do not mind. In return one
// thread can unpack a piece without bank conflicts, and what a thread holds of a query or a result in an MMA is 16
// adjacent bytes of memory.
#pragma once
#include "launch.cuh"
#include "mma.cuh"
#include "warp.cuh"

constexpr int kHeadDim = 512;
constexpr int kHalfDim = kHeadDim / 2;
constexpr int kRopeDim = 64;
constexpr int kRopeStart = kHeadDim - kRopeDim;
constexpr int kTile = 64;
constexpr int kPanelBytes = kTile * 128;
constexpr int kQ8Bytes = kHeadDim + kHeadDim / 32;
constexpr int kQ4Bytes = kHeadDim / 2 + kHeadDim / 16;
constexpr int kWindowTiles = (MAX_WINDOW + kTile - 1) / kTile;
constexpr int kPickTiles = (MAX_PICKS + 255) / 256 * 256 / kTile;  // whole rounds of a block's threads

// A code's bits, moved into a bfloat16, are its value times 2^-120 (e4m3) or 2^-126 (e2m1). One multiplication cannot
// both undo that and apply the scale, so tiles hold the values divided by this. They are exact up to 2^47.
constexpr float kTileUnit = 0x1p32f;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLogitScale = 0.04419417382415922f * kLog2E * kTileUnit;  // 1 / sqrt(kHeadDim), for powers of two
constexpr float kNoMax = -1e30f;                                         // finite, so that differences are too
// A head's running maximum may lag by so many powers of two, which spares most tiles the rescaling of the sums.
constexpr float kMaxSlack = 3;

using HalfTile = uint8_t[4][kPanelBytes];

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
      pages[i] = of.picks[i] < 0 ? 0 : __ldcg(table + min(unsigned(of.picks[i] >> p.page_shift), p.pages_per_slot - 1));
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
// first. The others name some record too, which unpacks to finite values and gets the weight zero.
struct alignas(16) RowEntries {
  const uint8_t* recent[kWindowTiles][16][4];  // entry e of a tile is at [e % 16][e / 16]
  uint32_t picked[kPickTiles][16][4];          // the same, as indices into the pool
  float4 angles[kRopeDim / 4];
  uint8_t counts[kWindowTiles + kPickTiles + 1][2];  // the seen entries in each half of a tile

  // THREADS threads work together, and a barrier must follow.
  template <int THREADS>
  __device__ __forceinline__ void locate(const Params& p, int row, const Indices<THREADS>& at) {
    const unsigned thread = threadIdx.x % THREADS, position = min(at.position, p.positions - 1);
    const unsigned slot = min(at.slot, p.slots - 1), before = min(at.before, row);
    const float4 turn = __ldcg(p.rope + position * (kRopeDim / 4) + thread % (kRopeDim / 4));
#pragma unroll 1
    for (unsigned entry = thread; entry < p.window_tiles * kTile; entry += THREADS) {
      const bool seen = entry < p.window && entry <= position - at.floor;
      const unsigned back = seen ? entry : 0;
      const uint8_t* older = p.ring + slot * p.ring_stride + (position - back) % p.ring_size * kQ8Bytes;
      recent[entry / kTile][entry % 16][entry / 16 % 4] =
          back > before ? older : p.fresh + (row - back) * p.fresh_stride;
      count(entry, seen);
    }
#pragma unroll
    for (int i = 0; i < at.kEach; ++i) {
      const unsigned entry = thread + i * THREADS, within = at.picks[i] & ((1 << p.page_shift) - 1);
      picked[entry / kTile][entry % 16][entry / 16 % 4] = min(at.pages[i], p.pages - 1) << p.page_shift | within;
      count(p.window_tiles * kTile + entry, at.picks[i] >= 0);
    }
    if (thread < kRopeDim / 4) angles[thread] = turn;
    if (thread == 0) counts[p.window_tiles + kPickTiles][0] = 0;
  }

  // For a whole warp.
  __device__ __forceinline__ int count_tiles(const Params& p) const {
    const int tile = p.window_tiles + min(threadIdx.x % 32, kPickTiles);
    return p.window_tiles + __popc(__ballot_sync(ALL_LANES, counts[tile][0]));
  }

  __device__ __forceinline__ int seen(int tile) const { return counts[tile][0] + counts[tile][1]; }

  // Fetches the records of every `step`th tile from `tile` on into the L2 cache.
  template <int THREADS>
  __device__ __forceinline__ void prefetch(const Params& p, int tile, int tiles, int step) const {
    constexpr int kSector = 32, kSharing = THREADS / kTile;
    const unsigned entry = threadIdx.x % THREADS / kSharing;
#pragma unroll 1
    for (; tile < tiles; tile += step) {
      const int pick_tile = tile - p.window_tiles;
      const uint8_t* record =
          pick_tile < 0 ? recent[tile][entry / 4][entry % 4] : p.record(picked[pick_tile][entry / 4][entry % 4]);
      const int bytes = pick_tile < 0 ? kQ8Bytes : kQ4Bytes;
#pragma unroll 1
      for (int byte = threadIdx.x % kSharing * kSector; byte < bytes; byte += kSharing * kSector) {
        prefetch_sector(record + byte);
      }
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
  uint32_t MMA;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(MMA) : "r"(a), "r"(b));
  return MMA;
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

// What turns such bits into tile values, under two Q8 scales in the halves of a word.
__device__ __forceinline__ uint32_t q8_factors(uint32_t scales) { return (scales + (120 - 32) * 0x10001) << 7; }

// The same for two Q4 scales, which are e4m3.
__device__ __forceinline__ uint32_t q4_factors(uint32_t scales) {
  constexpr uint32_t kTwoTo120 = (127 + 120) * 0x00800080, kTwoTo94 = (127 + 126 - 32) * 0x00800080;
  return mul_bf16x2(mul_bf16x2(scales << 4 & 0x07F007F0, kTwoTo120), kTwoTo94);
}

// 32 features of a window record.
struct Q8Piece {
  uint4 codes[2];
  uint32_t scale;

  __device__ __forceinline__ void load(const uint8_t* record, int piece) {
    codes[0] = __ldca(reinterpret_cast<const uint4*>(record) + 2 * piece);
    codes[1] = __ldca(reinterpret_cast<const uint4*>(record) + 2 * piece + 1);
    scale = __ldca(record + kHeadDim + piece);
  }

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t bits = e4m3_bits(word(codes[t / 2], t % 2 * 2 + j / 2), 0, j % 2 * 2, j % 2 * 2 + 1);
    return mul_bf16x2(bits, q8_factors(scale * 0x10001));
  }
};

// 32 features of a compressed record.
struct Q4Piece {
  uint4 codes;
  uint32_t scales;

  __device__ __forceinline__ void load(const uint8_t* record, int piece) {
    codes = __ldca(reinterpret_cast<const uint4*>(record) + piece);
    scales = __ldca(reinterpret_cast<const uint16_t*>(record + kHeadDim / 2) + piece);
  }

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t both = q4_factors(widen_bytes(scales, 0, 0, 1));
    const uint32_t nibbles = widen_bytes(word(codes, t) << 4, word(codes, t), j, 4 + j);
    return mul_bf16x2(nibbles << 2 & kE2M1Bits, __byte_perm(both, 0, t < 2 ? 0x1010 : 0x3232));
  }
};

// A warpgroup unpacks half a tile at a time, and each of its threads the same piece of four entries.
__device__ __forceinline__ int first_entry() { return threadIdx.x % 128 / 8; }

__device__ __forceinline__ void load_recent(Q8Piece (&pieces)[4], const RowEntries& entries, int tile, int half) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i].load(entries.recent[tile][first_entry()][i], 8 * half + threadIdx.x % 8);
}

__device__ __forceinline__ uint4 own_picks(const Params& p, const RowEntries& entries, int tile) {
  return *reinterpret_cast<const uint4*>(entries.picked[tile - p.window_tiles][first_entry()]);
}

__device__ __forceinline__ void load_picked(Q4Piece (&pieces)[4], const Params& p, uint4 picks, int half) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i].load(p.record(word(picks, i)), 8 * half + threadIdx.x % 8);
}

template <int FIRST = 0, int END = 4, typename Piece>
__device__ __forceinline__ void unpack(const Piece (&pieces)[4], HalfTile& to) {
  uint8_t* own = to[0] + swizzled(first_entry(), threadIdx.x % 8 * 16);
#pragma unroll
  for (int i = FIRST; i < END; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 chunk = {pieces[i].pair(0, j), pieces[i].pair(1, j), pieces[i].pair(2, j), pieces[i].pair(3, j)};
      *reinterpret_cast<uint4*>(own + j * kPanelBytes + i * 16 * 128) = chunk;
    }
  }
}

// Turns two pairs of bfloat16 by their cosines and sines; `sign` is -1 for the way back.
__device__ __forceinline__ void rotate(uint32_t& first, uint32_t& second, float4 angles, float sign) {
  const float2 a = unpack_bf16(first), b = unpack_bf16(second);
  first = pack_bf16(a.x * angles.x - a.y * (sign * angles.y), a.x * (sign * angles.y) + a.y * angles.x);
  second = pack_bf16(b.x * angles.z - b.y * (sign * angles.w), b.x * (sign * angles.w) + b.y * angles.z);
}

// Turns a thread's 8 features of one piece for two heads.
__device__ __forceinline__ void rotate(uint4 (&heads)[2], float4 low, float4 high, float sign) {
#pragma unroll
  for (uint4& features : heads) {
    rotate(features.x, features.y, low, sign);
    rotate(features.z, features.w, high, sign);
  }
}

// The left operand for the chunks c and c + 1 of a panel, from a thread's features of those pieces for two heads.
__device__ __forceinline__ uint4 query_operand(const uint4 (&piece)[2], const uint4 (&next)[2], int panel) {
  return {word(piece[0], panel), word(piece[1], panel), word(next[0], panel), word(next[1], panel)};
}

__device__ __forceinline__ float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Lets a running maximum catch up with the best new logit if it must. Returns the factor for what was summed under it.
__device__ __forceinline__ float raise_max(float& row_max, float best) {
  const float old = row_max;
  row_max = best > old + kMaxSlack ? best : old;
  return exp2_approx(old - row_max);
}

// What turns a head's weighted sum of tile values into its result.
__device__ __forceinline__ float output_scale(float row_max, float row_sum, float sink) {
  return kTileUnit * __frcp_rn(row_sum + exp2_approx(sink * kLog2E - row_max));
}
