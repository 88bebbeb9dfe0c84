// A slice is 64 features of all of a segment's entries. A warpgroup of the split kernel keeps one packed in shared
// memory, and unpacks it into the A operands of PV.
#pragma once
#include "attention_packed.cuh"

namespace split {

using namespace packed;

constexpr int kMaxTiles = 10;
constexpr int kMaxValueTiles = 12;  // where a tile of Q8 records counts twice, for its wider codes

// A thread sums this feature of its slice and the next one, which is what a transposing load of Q4 codes gives it.
__device__ __forceinline__ unsigned own_feature() { return own_warp() / 2 * 32 + 4 * lane_g() + own_warp() % 2 * 2; }

// From a thread's two features of the entries 8i + 2t and the next.
__device__ __forceinline__ Operands value_operands(const uint2 (&pairs)[8]) {
  Operands a;
#pragma unroll
  for (int i = 0; i < 4; ++i) a.steps[i] = {pairs[2 * i].x, pairs[2 * i].y, pairs[2 * i + 1].x, pairs[2 * i + 1].y};
  return a;
}

// Of Q8 and Q4 records.
struct CodedSlice {
  uint4 codes[2][kMaxValueTiles * kTile + 4];  // for each 32 features, entry by entry
  uint16_t factors[kMaxTiles][4][4][8][2];     // of each block; entry 8i + 2t + j is at [t][i][j]

  // Starts to copy the codes, and stores the scales as factors. Two threads share an entry.
  __device__ __forceinline__ void fetch(const Params& p, const RowEntries& entries, int tiles, unsigned panel) {
    const unsigned entry = threadIdx.x % 128 / 2, half = threadIdx.x % 2, piece = 2 * panel + half;
    const auto in_window = [&](int i) { return i < kWindowTiles && i < p.window_tiles; };
    const uint8_t* records[kMaxTiles];
    uint32_t scales[kMaxTiles];
#pragma unroll
    for (int i = 0; i < kMaxTiles; ++i) {
      if (in_window(i)) records[i] = entries.window_record(i, entry);
      else if (i < tiles) records[i] = entries.picked_record(p, i, entry);
    }
#pragma unroll
    for (int i = 0; i < kMaxTiles && i < tiles; ++i) {
      if (in_window(i)) {
        const uint8_t* from = records[i] + 64 * panel + 16 * half;
        for (int j = 0; j < 2; ++j) cp_async<16>(&codes[j][2 * (i * kTile + entry) + half], from + 32 * j);
        scales[i] = __ldca(records[i] + kHeadDim + piece);
      } else {
        cp_async<16>(&codes[half][(p.window_tiles + i) * kTile + entry], records[i] + 16 * piece);
        scales[i] = __ldca(reinterpret_cast<const uint16_t*>(records[i] + kHalfDim) + piece);
      }
    }
#pragma unroll
    for (int i = 0; i < kMaxTiles && i < tiles; ++i) {
      const uint32_t own = scales[i];
      const uint32_t two = in_window(i) ? q8_factors(own * 0x10001) : q4_factors(widen_bytes(own, 0, 0, 1));
      for (int j = 0; j < 2; ++j) factors[i][2 * half + j][entry / 2 % 4][entry / 8][entry % 2] = two >> 16 * j;
    }
  }

  template <bool IN_WINDOW>
  __device__ __forceinline__ Operands unpack(const Params& p, int tile) const {
    const uint4* own_codes = codes[own_feature() / 32];
    const auto& stored = factors[tile][own_feature() / 16][lane_t()];
    const uint4 own_factors[2] = {read<uint4>(stored[0]), read<uint4>(stored[4])};
    uint2 pairs[8];
    if (IN_WINDOW) {
      const uint8_t* own = reinterpret_cast<const uint8_t*>(own_codes + 2 * (tile * kTile + 2 * lane_t()));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint8_t* at = own + own_feature() % 32 + i * 8 * 32;
        const uint32_t both = word(own_factors[i / 4], i % 4);
        const uint4 four = Q8Records::pairs(read<uint16_t>(at), read<uint16_t>(at + 32), both);
        pairs[i] = {four.x, four.y};
      }
    } else {
      const uint4* rows = own_codes + (p.window_tiles + tile) * kTile + threadIdx.x % 32;
      const uint4 nibbles[2] = {ldmatrix_trans(rows), ldmatrix_trans(rows + 32)};
      const unsigned turn = own_warp() % 2 ? 0 : 8;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t own = word(nibbles[i / 4], i % 4);
        pairs[i] = Q4Records::two_pairs(__funnelshift_l(own, own, turn), __funnelshift_l(own, own, turn - 6),
                                        word(own_factors[i / 4], i % 4));
      }
    }
    return value_operands(pairs);
  }

  // Calls sum(first, end, unpack) for each run of tiles that are unpacked alike.
  template <typename Sum>
  __device__ __forceinline__ void for_each_run(const Params& p, int tiles, unsigned, Sum sum) const {
    sum(0, p.window_tiles, [&](int tile) { return unpack<true>(p, tile); });
    sum(p.window_tiles, tiles, [&](int tile) { return unpack<false>(p, tile); });
  }
};

// Of mixed records. The last slice is bfloat16, and so twice as large.
struct MixedSlice {
  // For each 32 bytes of the slice, entry by entry. Entry 8i + 2t + j is at 8i + 4j + t, against bank conflicts.
  alignas(16) uint8_t planes[4][kMaxTiles * kTile + 2][32];
  uint16_t factors[kMaxTiles][4][8][2];  // entry 8i + 2t + j is at [t][i][j]

  // Eight lanes share an entry.
  __device__ __forceinline__ void fetch(const Params& p, const RowEntries& entries, int tiles, unsigned panel) {
    const unsigned lane = threadIdx.x % 8, place = threadIdx.x % 128 / 8;
    const unsigned first = place / 8 * 8 + place % 4 * 2 + place / 4 % 2, scaled = first + lane % 4 * 16;
    // Every address is read first: a read of shared memory would queue behind the copies before it.
    const int window_tiles = entries.window_tiles(p);
    const uint8_t* recent[kWindowTiles][4];
    uint4 picked[kPickTiles];
#pragma unroll
    for (int i = 0; i < 4 * kWindowTiles; ++i) recent[i / 4][i % 4] = entries.recent[i / 4][first][i % 4];
#pragma unroll
    for (int i = 0; i < kPickTiles; ++i) picked[i] = read<uint4>(entries.picked[i][first]);
    // Starts a tile's copies, and returns the scale of the entry `scaled`.
    const auto copy = [&](int tile, auto record) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint8_t* from = record(i) + (64 * panel + 8 * lane);
        const auto to = [&](int plane) {
          return planes[plane + lane / 4][tile * kTile + 16 * i + place] + lane % 4 * 8;
        };
        cp_async<8>(to(0), from);
        if (panel == kPanels - 1) cp_async<8>(to(2), from + 64);
      }
      const uint8_t* own = lane & 2 ? (lane & 1 ? record(3) : record(2)) : (lane & 1 ? record(1) : record(0));
      return panel == kPanels - 1 ? 0 : __ldca(own + kMixedScales + panel);
    };
    const auto store_factor = [&](int tile, uint32_t scale) {
      if (lane < 4) factors[tile][scaled / 2 % 4][scaled / 8][scaled % 2] = q8_factors(scale);
    };
    uint32_t recent_scales[kWindowTiles], picked_scales[kPickTiles];
#pragma unroll
    for (int i = 0; i < kWindowTiles && i < window_tiles; ++i) {
      recent_scales[i] = copy(i, [&](int j) { return recent[i][j]; });
    }
#pragma unroll
    for (int i = 0; i < kPickTiles && window_tiles + i < tiles; ++i) {
      picked_scales[i] = copy(window_tiles + i, [&](int j) { return p.record(word(picked[i], j)); });
    }
#pragma unroll
    for (int i = 0; i < kWindowTiles && i < window_tiles; ++i) store_factor(i, recent_scales[i]);
#pragma unroll
    for (int i = 0; i < kPickTiles && window_tiles + i < tiles; ++i) store_factor(window_tiles + i, picked_scales[i]);
  }

  template <bool KEPT>
  __device__ __forceinline__ Operands unpack(int tile) const {
    const unsigned byte = own_feature() * (KEPT ? 2 : 1);
    const uint8_t* own = planes[byte / 32][tile * kTile + lane_t()] + byte % 32;
    const auto& stored = factors[tile][lane_t()];
    const uint4 own_factors[2] = {read<uint4>(stored[0]), read<uint4>(stored[4])};
    uint2 pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint8_t *even = own + i * 8 * 32, *odd = even + 4 * 32;
      if (KEPT) {
        pairs[i] = MixedRecords::kept_pairs(read<uint32_t>(even), read<uint32_t>(odd));
      } else {
        const uint4 four = Q8Records::pairs(read<uint16_t>(even), read<uint16_t>(odd), word(own_factors[i / 4], i % 4));
        pairs[i] = {four.x, four.y};
      }
    }
    return value_operands(pairs);
  }

  template <typename Sum>
  __device__ __forceinline__ void for_each_run(const Params&, int tiles, unsigned panel, Sum sum) const {
    if (panel == kPanels - 1) sum(0, tiles, [&](int tile) { return unpack<true>(tile); });
    else sum(0, tiles, [&](int tile) { return unpack<false>(tile); });
  }
};

using Slice = std::conditional_t<kMixed, MixedSlice, CodedSlice>;

}  // namespace split
