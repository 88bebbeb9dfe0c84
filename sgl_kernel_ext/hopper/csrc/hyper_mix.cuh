// The first half of a mix of four streams of WIDTH values: a split-K GEMM whose weights stay in registers.
//
// A block takes one band of columns, of every stream, and rows pass by in tiles. A warp sums its 32 columns over the
// streams in turn, and then the warps are added in turn. Within an MMA the order of the inputs is free, so each lane
// takes eight adjacent ones.
#pragma once
#include <algorithm>

#include "hyper.cuh"
#include "mma.cuh"

constexpr int INPUTS = COPIES * WIDTH;
constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int BAND = 4 * WARPS, BANDS = VECTORS / BAND;  // a band's vectors, and a row's bands
constexpr int TILE_ROWS = 8;
static_assert(TILE_ROWS == WARPS, "where a tile is not multiplied, a warp takes a row");
constexpr int OCTETS = MIX / 8;  // of outputs

// A row's sums over some columns: the outputs, then four sums of squares.
struct alignas(16) Partial {
  static constexpr int VALUES = MIX + 4;
  float values[VALUES];
};

using TilePartials = Partial[WARPS][TILE_ROWS];

// A lane's row of a tile, and its vector of a band.
struct Fragment {
  int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, member = threadIdx.x % 4, vector = 4 * warp + member;
};

// Makes COUNT octets of outputs, from octet `first` on.
//
// A weight is the sum of two bfloat16 values, to within 2^-17 of it. They take an MMA's upper and lower eight rows.
template <int COUNT>
struct Multiplier {
  struct Sums {
    float products[COUNT][4] = {};
    float squares = 0.0f;
  };

  Fragment fragment;
  int band, first;
  uint4 weights[COUNT][COPIES][2];

  __device__ __forceinline__ Multiplier(const float4* fn, int band, int first) : band(band), first(first) {
#pragma unroll
    for (int i = 0; i < COUNT * COPIES * 2; ++i) {
      const int octet = i / (COPIES * 2), stream = i / 2 % COPIES, output = 8 * (first + octet) + fragment.row;
      const float4 four = __ldg(fn + 2 * ((output * COPIES + stream) * VECTORS + column()) + i % 2);
      const uint2 front = split(four.x, four.y), back = split(four.z, four.w);
      weights[octet][stream][i % 2] = {front.x, front.y, back.x, back.y};
    }
  }

  __device__ __forceinline__ int column() const { return band * BAND + fragment.vector; }

  __device__ __forceinline__ void add(Sums& sums, int stream, Vector values) const {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(values.pairs);
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i)
      mma_bf16(sums.products[i % COUNT], weights[i % COUNT][stream][i / COUNT], pairs[i / COUNT * 2],
               pairs[i / COUNT * 2 + 1]);
    sums.squares += values.squared();
  }

  __device__ __forceinline__ void share(const Sums& sums, TilePartials& tile) const {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const float* products = sums.products[i / 2];
      Partial& partial = tile[fragment.warp][2 * fragment.member + i % 2];
      partial.values[8 * (first + i / 2) + fragment.row] = products[i % 2] + products[2 + i % 2];
    }
    tile[fragment.warp][fragment.row].values[MIX + fragment.member] = sums.squares;
  }

  // Adds up what the warps have shared, into `partials` [rows][BANDS]. The squares go with the last octet.
  __device__ __forceinline__ void store(const TilePartials& tile, Partial* partials, int64_t top, int64_t rows) const {
    const int row = threadIdx.x / 32, value = threadIdx.x % 32;
    const int end = first + COUNT < OCTETS ? 8 * (first + COUNT) : Partial::VALUES;
    if (top + row >= rows || value < 8 * first || value >= end) return;
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += tile[warp][row].values[value];
    partials[(top + row) * BANDS + band].values[value] = total;
  }

 private:
  // Two weights -> their leading parts, and what those leave over.
  static __device__ __forceinline__ uint2 split(float a, float b) {
    const uint32_t leading = pack_bf16(a, b);
    return {leading, pack_bf16(a - unpack_bf16(leading).x, b - unpack_bf16(leading).y)};
  }
};

// Among how many groups of BANDS blocks the tiles are dealt, if `resident` blocks can run at once.
inline int row_groups(int64_t rows, int64_t resident) {
  return std::max<int64_t>(std::min((rows + TILE_ROWS - 1) / TILE_ROWS, resident / BANDS), 1);
}
