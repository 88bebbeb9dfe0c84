// Indexer scores for SETS sets of 32 heads of 128, on the FP8 tensor cores. The sets' sums are added in turn.
//
// A Q4I vector is e2m1 codes times powers of two, which e4m3 holds under one scale per vector. Keys are scaled to at
// most 24 and queries to below 16, so that a dot fits float16; that is exact for blocks down to 2^-9 of their vector's
// largest, and smaller ones are rounded. Dots and sums over heads are float16, which is finer than the reference's
// bfloat16 and, with half the registers and additions of float32, takes a quarter less time in prefill.
//
// Keys are decoded straight into the registers of the MMA's A operand, and queries are its B operand. Adjacent rows
// of one sequence form a run, which decodes each key once. Every block takes an equal share of all runs' tiles, so the
// work follows what the rows see, however uneven they are.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "launch.cuh"
#include "mma.cuh"
#include "warp.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr int BLOCKS_PER_SM = 3;  // blocks on an SM: one multiplies while the others decode or sum
constexpr int HEADS = 32, DIM = 128, QUERY_BYTES = HEADS * DIM, RECORD_BYTES = 68;  // heads and queries are of one set
constexpr int TILE = 128, STAGE_BYTES = TILE * RECORD_BYTES;  // columns scored at once, 32 by each warp
constexpr int PIECE = 8, PIECE_BYTES = PIECE * RECORD_BYTES;  // entries that lie together: a candidate block
constexpr int RUN_ROWS = 16 / SETS, GROUP_ROWS = 4;           // the most rows in a run, and in one MMA
constexpr int SINGLE_STAGES = 3;                              // a single row is bound by memory, so it fetches ahead
constexpr int SETUP_TILES = 2;                                // what loading a run's queries costs
constexpr int GAPS = 16;                                      // a block this far below its key's largest is all zeros

struct Params {
  const bf16 *queries, *weights;
  const int *positions, *slots, *before, *after, *page_table, *candidates;
  const uint8_t* pool;
  bf16* scores;
  int64_t weights_stride, table_stride, candidates_stride, scores_stride;
  int rows, columns, ratio, page_shift;  // a page has 2^page_shift pieces, or entries if it is smaller than a piece
  float weight_scale;
};

// A set's head weights, first as they come and then divided by `scale`, so that sums over heads fit float16.
struct alignas(16) Weights {
  union {
    float raw[HEADS];
    __half scaled[HEADS];
  };
  float scale;

  __device__ const __half2* pairs() const { return reinterpret_cast<const __half2*>(scaled); }
};

struct Shared {
  union {
    struct {
      uint8_t query[SETS][QUERY_BYTES], stages[SINGLE_STAGES * STAGE_BYTES];
    } single;
    struct {
      uint8_t queries[SETS][RUN_ROWS * QUERY_BYTES], stage[STAGE_BYTES];
    } run;
  };
  Weights weights[RUN_ROWS][SETS];
  uint2 magnitudes[GAPS];  // the e4m3 codes of the eight e2m1 magnitudes, times 2^(2 - gap)
  int warp_costs[WARPS], first_row, first_offset;
};

// The rows from `row` to the end of its run. Only a run's first row has a cost, in tiles times groups.
struct Run {
  int row, rows, slot, seen, groups, cost;
  const int* blocks;  // null where column c is entry c

  __device__ Run(const Params& p, int row) : row(row), slot(p.slots[row]), blocks(nullptr) {
    int place = p.before[row] % RUN_ROWS;
    rows = min(min(RUN_ROWS - place, p.after[row] + 1), p.rows - row);
    seen = (p.positions[row] + rows) / p.ratio;
    if (p.candidates && seen > p.columns) {  // only then do the rows' candidates leave out blocks, and so differ
      place = 0, rows = 1, seen = (p.positions[row] + 1) / p.ratio;
      if (seen > p.columns) blocks = p.candidates + row * p.candidates_stride;
    }
    seen = min(seen, p.columns);
    groups = (rows + GROUP_ROWS - 1) / GROUP_ROWS;
    cost = seen > 0 && (place == 0 || row == 0) ? (tiles() + SETUP_TILES) * groups : 0;
  }

  __device__ int tiles() const { return (seen + TILE - 1) / TILE; }

  // How many tiles begin within this much of the run's cost.
  __device__ int tiles_within(int spent) const {
    return max(0, min(tiles(), (spent + groups - 1) / groups - SETUP_TILES));
  }
};

// As `wgmma_e4m3`, with `a` in registers and pairs of float16 as the result.
#define KEY_DOTS_4(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define KEY_DOTS_8(d, i) KEY_DOTS_4(d, i), KEY_DOTS_4(d, i + 4)
#define KEY_DOTS_32(d, i) KEY_DOTS_8(d, i), KEY_DOTS_8(d, i + 8), KEY_DOTS_8(d, i + 16), KEY_DOTS_8(d, i + 24)
#define DEFINE_WGMMA_KEYS(N, PAIRS, A_REST)                                                                 \
  __device__ __forceinline__ void wgmma_keys(uint32_t (&d)[PAIRS], uint32_t (&a)[4], uint64_t b, int add) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\nwgmma.mma_async.sync.aligned.m64n" #N             \
                 "k32.f16.e4m3.e4m3 {" WGMMA_NAMES_##PAIRS "}, {%0, " A_REST "}, %1, p, 1, 1;\n}"            \
                 : "+r"(a[0]), "+l"(b), "+r"(add), KEY_DOTS_##PAIRS(d, 0)                                    \
                 : "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                         \
  }
DEFINE_WGMMA_KEYS(32, 8, "%11, %12, %13")
DEFINE_WGMMA_KEYS(128, 32, "%35, %36, %37")

// As `wgmma_wait`.
template <int PENDING, int PAIRS>
__device__ __forceinline__ void wgmma_wait_dots(uint32_t (&dots)[PAIRS]) {
  wgmma_wait<PENDING>();
#pragma unroll
  for (uint32_t& pair : dots) asm volatile("" : "+r"(pair)::"memory");
}

__device__ __forceinline__ float from_exponent(int biased) { return __int_as_float(biased << 23); }

// One block of one head of a set's query: thread i has block i % 4 of head i / 4.
struct QueryBlock {
  union {
    uint4 vectors[4];
    __nv_bfloat162 pairs[16];
    uint32_t words[16];
  };
  float weight;

  __device__ __forceinline__ void load(const Params& p, int64_t row, int set) {
    const uint4* own = reinterpret_cast<const uint4*>(p.queries + (row * SETS + set) * HEADS * DIM) + threadIdx.x * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) vectors[i] = own[i];
    const float given = p.weights[row * p.weights_stride + set * HEADS + threadIdx.x / 4];
    weight = __float2bfloat16(given * p.weight_scale);
  }

  // Writes the head as a line of a B operand, in the order in which keys are decoded. Returns its weight, which
  // carries the head's scale and the keys' 2^-2.
  __device__ __forceinline__ float store(uint8_t* operand, int line) const {
    __nv_bfloat162 maxima = __habs2(pairs[0]);
#pragma unroll
    for (int i = 1; i < 16; ++i) maxima = __hmax2(maxima, __habs2(pairs[i]));
    int exponent = max(__bfloat16_as_ushort(__hmax(maxima.x, maxima.y)) >> 7, 32);
    exponent = max(exponent, __shfl_xor_sync(ALL_LANES, exponent, 1));
    exponent = max(exponent, __shfl_xor_sync(ALL_LANES, exponent, 2));
    const float scale = from_exponent(254 + 3 - exponent);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      *reinterpret_cast<uint32_t*>(operand + swizzled(line, 16 * i + threadIdx.x % 4 * 4)) =
          bf16_to_e4m3(words[2 * i], words[2 * i + 1], scale);
    }
    return weight * from_exponent(exponent - 3 - 2);
  }
};

// A thread's part of a tile: block lane % 4 of four adjacent keys, as the A operands of two MMAs.
struct Keys {
  uint32_t codes[2][4][4];  // [MMA][step along the vector][register]
  float scales[4];

  // The column in the tile of the thread's key i. Rotating the four by the lane avoids bank conflicts.
  __device__ static int column(int i) { return threadIdx.x / 4 * 4 + (threadIdx.x / 4 + i) % 4; }

  __device__ __forceinline__ void decode(const uint8_t* stage, const uint2* magnitudes) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* record = reinterpret_cast<const uint32_t*>(stage + column(i) * RECORD_BYTES);
      const uint32_t exponents = record[16];
      const uint32_t maxima = __vmaxu2(permute(exponents, 0, 0x4140), permute(exponents, 0, 0x4342));
      const int largest = max(maxima & 0xFF, maxima >> 16), own = permute(exponents, 0, 0x4440 + threadIdx.x % 4);
      const uint2 table = magnitudes[min(largest - own, GAPS - 1)];
      scales[i] = from_exponent(largest);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint32_t word = record[threadIdx.x % 4 * 4 + step], sizes = word & 0x77777777;
        uint32_t(&operand)[4] = codes[i / 2][step];
        operand[i % 2] = permute(table.x, table.y, sizes) | (permute(word << 4, word, 0x5140) & 0x80808080);
        operand[i % 2 + 2] = permute(table.x, table.y, sizes >> 16) | (permute(word << 4, word, 0x7362) & 0x80808080);
      }
    }
  }

  template <int PAIRS>
  __device__ __forceinline__ void multiply(uint32_t (&dots)[PAIRS], int mma, uint64_t queries) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma_keys(dots, codes[mma][step], queries + 2 * step, step > 0);
    wgmma_commit();
  }
};

// Copies tiles into a ring of stages, ahead of their use. A warp copies and reads only its own four pieces.
template <int STAGES, bool SMALL_PAGES>
struct KeyStream {
  const Params& p;
  const Run& run;
  uint8_t* stages;
  int first, end;
  int pieces;  // lane 8i + j knows where piece i of the j-th of eight tiles lies in the pool

  __device__ __forceinline__ KeyStream(const Params& p, const Run& run, uint8_t* stages, int first, int end)
      : p(p), run(run), stages(stages), first(first), end(end) {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) fetch(i);
  }

  __device__ __forceinline__ int locate(int tile) const {
    int piece = tile * (TILE / PIECE) + threadIdx.x / 8;
    if (tile >= end || piece * PIECE >= run.seen) return -1;
    if (run.blocks) piece = max(run.blocks[piece], 0);
    const int page = p.page_table[run.slot * p.table_stride + (piece >> p.page_shift)];
    return page << p.page_shift | (piece & ((1 << p.page_shift) - 1));
  }

  // Where a page is smaller than a piece, each thread copies one entry.
  __device__ __forceinline__ void fetch_entry(unsigned i) const {
    int entry = (first + i) * TILE + threadIdx.x;
    if (first + i < end && entry < run.seen) {
      const int newest = (p.positions[run.row] + 1) / p.ratio - 1;
      if (run.blocks) entry = min(max(run.blocks[entry / PIECE], 0) * PIECE + entry % PIECE, newest);
      const int64_t page = p.page_table[run.slot * p.table_stride + (entry >> p.page_shift)];
      const uint8_t* from = p.pool + (page << p.page_shift | (entry & ((1 << p.page_shift) - 1))) * RECORD_BYTES;
      uint8_t* to = stages + i % STAGES * STAGE_BYTES + threadIdx.x * RECORD_BYTES;
#pragma unroll
      for (int offset = 0; offset < RECORD_BYTES; offset += 4) cp_async<4>(to + offset, from + offset);
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void fetch(unsigned i) {
    if (SMALL_PAGES) return fetch_entry(i);
    const int part = threadIdx.x % 8;
    if (i % 8 == 0) pieces = locate(first + i + part);
    const int piece = __shfl_sync(ALL_LANES, pieces, i % 8, 8);
    const uint8_t* from = p.pool + int64_t(piece) * PIECE_BYTES + part * 16;
    uint8_t* to = stages + i % STAGES * STAGE_BYTES + threadIdx.x / 8 * PIECE_BYTES + part * 16;
#pragma unroll
    for (int offset = 0; offset < PIECE_BYTES; offset += 128)
      if (piece >= 0 && offset + part * 16 < PIECE_BYTES) cp_async<16>(to + offset, from + offset);
    cp_async_commit();
  }

  __device__ __forceinline__ void take(int tile, Keys& keys, const uint2* magnitudes) {
    const unsigned i = tile - first;
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    keys.decode(stages + i % STAGES * STAGE_BYTES, magnitudes);
    __syncwarp();
    fetch(i + STAGES);
  }
};

// Scales the sets' weights to below 2^-4, and makes them and the queries visible.
__device__ __forceinline__ void commit_queries(Shared& shared, int rows) {
  fence_async_proxy();
  __syncthreads();
  for (int i = threadIdx.x / 32; i < rows * SETS; i += WARPS) {
    Weights& weights = shared.weights[i / SETS][i % SETS];
    const float weight = weights.raw[threadIdx.x % 32];
    const int exponent = max(__reduce_max_sync(ALL_LANES, __float_as_uint(fabsf(weight)) >> 23), 1);
    __syncwarp();
    weights.scaled[threadIdx.x % 32] = __float2half(weight * from_exponent(254 - 5 - exponent));
    weights.scale = from_exponent(exponent + 5);
  }
  __syncthreads();
}

// The weighted sums of four pairs of heads, whose dots and weights are this many pairs apart.
__device__ __forceinline__ __half2 sum_heads(const uint32_t* dots, int dots_step, const __half2* weights,
                                             int weights_step) {
  __half2 sum = {};
#pragma unroll
  for (int j = 0; j < 4; ++j)
    sum = __hfma2(__hmax2(reinterpret_cast<const __half2&>(dots[j * dots_step]), {}), weights[j * weights_step], sum);
  return sum;
}

// Takes a set's sums into a key's score.
__device__ __forceinline__ void add_set(float& score, int set, __half2 sums, float key_scale, float set_scale) {
  const float sum = __fmul_rn(__low2float(sums) + __high2float(sums), key_scale);
  score = set ? fmaf(sum, set_scale, score) : __fmul_rn(sum, set_scale);
}

// Adds a pair across two lanes: the lane with `bit` set gets the sum of `upper`, and the other that of `lower`.
__device__ __forceinline__ __half2 add_across(__half2 lower, __half2 upper, int bit) {
  const bool set = threadIdx.x & bit;
  return (set ? upper : lower) + __shfl_xor_sync(ALL_LANES, set ? lower : upper, bit);
}

// One row: the MMA's 32 columns are a set's heads, of which each of four lanes sums eight.
template <bool SMALL_PAGES>
__device__ __forceinline__ void score_single(const Params& p, const Run& run, int first, int end, Shared& shared) {
  QueryBlock queries[SETS];
#pragma unroll
  for (int set = 0; set < SETS; ++set) queries[set].load(p, run.row, set);
  KeyStream<SINGLE_STAGES, SMALL_PAGES> stream(p, run, shared.single.stages, first, end);
#pragma unroll
  for (int set = 0; set < SETS; ++set)
    shared.weights[0][set].raw[threadIdx.x / 4] = queries[set].store(shared.single.query[set], threadIdx.x / 4);
  commit_queries(shared, 1);
  __half2 weights[SETS][4];
  float set_scales[SETS];
#pragma unroll
  for (int set = 0; set < SETS; ++set) {
    for (int j = 0; j < 4; ++j) weights[set][j] = shared.weights[0][set].pairs()[4 * j + threadIdx.x % 4];
    set_scales[set] = shared.weights[0][set].scale;
  }
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  const int own = Keys::column(2 * odd + upper);
  bf16* scores = p.scores + run.row * p.scores_stride;

  for (int tile = first; tile < end; ++tile) {
    Keys keys;
    stream.take(tile, keys, shared.magnitudes);
    uint32_t dots[SETS][2][8];
#pragma unroll
    for (int i = 0; i < 2 * SETS; ++i)
      keys.multiply(dots[i / 2][i % 2], i % 2, smem_descriptor(shared.single.query[i / 2]));
#pragma unroll
    for (int i = 0; i < 2 * SETS; ++i) wgmma_wait_dots<0>(dots[i / 2][i % 2]);
    const float key_scale = odd ? (upper ? keys.scales[3] : keys.scales[2]) : (upper ? keys.scales[1] : keys.scales[0]);
    float score;
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
      __half2 sums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = sum_heads(dots[set][i / 2] + i % 2, 2, weights[set], 1);
      const __half2 sum = add_across(add_across(sums[0], sums[2], 1), add_across(sums[1], sums[3], 1), 2);
      add_set(score, set, sum, key_scale, set_scales[set]);
    }
    if (tile * TILE + own < run.seen) scores[tile * TILE + own] = __float2bfloat16(score);
  }
}

// A group's 128 lines are ordered so that lane % 4 picks the row, whose heads then all land in one thread.
__device__ __forceinline__ void store_queries(const Params& p, const Run& run, Shared& shared) {
  const int head = threadIdx.x / 4;
  for (int first = 0; first < run.rows; first += GROUP_ROWS) {
#pragma unroll 1
    for (int set = 0; set < SETS; ++set) {
      QueryBlock queries[GROUP_ROWS];
#pragma unroll
      for (int i = 0; i < GROUP_ROWS; ++i) queries[i].load(p, run.row + min(first + i, run.rows - 1), set);
#pragma unroll
      for (int i = 0; i < GROUP_ROWS; ++i)
        shared.weights[first + i][set].raw[head] =
            queries[i].store(shared.run.queries[set] + first * QUERY_BYTES, head / 2 * 8 + 2 * i + head % 2);
    }
  }
  commit_queries(shared, run.rows);
}

// Takes a set into one row's scores for the two keys of an MMA. Heads are summed in the order of `score_single`, so a
// row gets the same bits in any batch.
__device__ __forceinline__ void score_pair(float* scores, int set, const uint32_t (&dots)[32], const Weights& weights,
                                           const float* key_scales) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    __half2 sums[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = sum_heads(dots + 2 * j + i, 8, weights.pairs() + j, 4);
    add_set(scores[i], set, (sums[0] + sums[1]) + (sums[2] + sums[3]), key_scales[i], weights.scale);
  }
}

template <bool SMALL_PAGES>
__device__ __forceinline__ void score_run(const Params& p, const Run& run, int first, int end, Shared& shared) {
  if (threadIdx.x < run.rows)
    tma_prefetch_l2(p.queries + int64_t(run.row + threadIdx.x) * SETS * HEADS * DIM, 2 * SETS * QUERY_BYTES);
  KeyStream<1, SMALL_PAGES> stream(p, run, shared.run.stage, first, end);
  store_queries(p, run, shared);
  const uint32_t unrotate = __funnelshift_l(0x76543210, 0x76543210, threadIdx.x / 4 * 8);  // undoes `Keys::column`

  for (int tile = first; tile < end; ++tile) {
    Keys keys;
    stream.take(tile, keys, shared.magnitudes);
    const int column = tile * TILE + threadIdx.x / 4 * 4, own_row = threadIdx.x % 4;
    bf16* scores = p.scores + (run.row + own_row) * p.scores_stride + column;
    const int own_rows = column < run.seen ? run.rows - own_row : 0;
    uint64_t queries = smem_descriptor(shared.run.queries);
#pragma unroll 1
    for (int row = 0; row < run.rows; row += GROUP_ROWS) {
      float four[4];
#pragma unroll
      for (int set = 0; set < SETS; ++set) {
        uint32_t dots[2][32];
        for (int i = 0; i < 2; ++i) keys.multiply(dots[i], i, queries + set * sizeof(shared.run.queries[0]) / 16);
        const Weights weights = shared.weights[row + own_row][set];
        wgmma_wait_dots<1>(dots[0]);
        score_pair(four, set, dots[0], weights, keys.scales);
        wgmma_wait_dots<0>(dots[1]);
        score_pair(four + 2, set, dots[1], weights, keys.scales + 2);
      }
      const uint32_t low = pack_bf16(four[0], four[1]), high = pack_bf16(four[2], four[3]);
      if (row < own_rows)
        *reinterpret_cast<uint2*>(scores) = {permute(low, high, unrotate), permute(low, high, unrotate >> 16)};
      scores += GROUP_ROWS * p.scores_stride, queries += GROUP_ROWS * QUERY_BYTES / 16;
    }
  }
}

// This block's share of the total cost, and a row at or before its beginning with the cost that precedes that row.
struct WorkRange {
  int begin, end, row, offset;

  __device__ __forceinline__ WorkRange(const Params& p, Shared& shared) {
    const int each = (p.rows + THREADS - 1) / THREADS, own_first = threadIdx.x * each;
    int cost = 0;
    for (int next = own_first; next < min(own_first + each, p.rows);) {
      const Run run(p, next);
      cost += run.cost, next += run.rows;
    }
    int through = warp_inclusive_sum(cost), total = 0;
    if (threadIdx.x % 32 == 31) shared.warp_costs[threadIdx.x / 32] = through;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      total += shared.warp_costs[warp];
      if (warp < threadIdx.x / 32) through += shared.warp_costs[warp];
    }
    const int size = (total + gridDim.x - 1) / gridDim.x;
    begin = blockIdx.x * size, end = min(begin + size, total);
    if (through - cost <= begin && begin < through) shared.first_row = own_first, shared.first_offset = through - cost;
    __syncthreads();
    row = shared.first_row, offset = begin < end ? shared.first_offset : end;
  }
};

template <bool SMALL_PAGES>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) score(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  if (threadIdx.x < GAPS) {
    const float one = from_exponent(127 + 2 - threadIdx.x);
    shared.magnitudes[threadIdx.x] = {pack_e4m3(0, one / 2, one, 1.5f * one),
                                      pack_e4m3(2 * one, 3 * one, 4 * one, 6 * one)};
  }
  pdl_wait();

  for (WorkRange work(p, shared); work.offset < work.end;) {
    const Run run(p, work.row);
    const int first = run.tiles_within(work.begin - work.offset), end = run.tiles_within(work.end - work.offset);
    if (run.cost > 0 && first < end) {
      if (run.rows == 1) score_single<SMALL_PAGES>(p, run, first, end, shared);
      else score_run<SMALL_PAGES>(p, run, first, end, shared);
      __syncthreads();
    }
    work.row += run.rows, work.offset += run.cost;
  }
}

struct IndexScoresArgs {
  Contiguous<const bf16, 3> queries;
  Unaligned<const bf16, 2> weights;
  Unaligned<const int, 2> row_table;
  Contiguous<const uint8_t, 3> pool;
  Unaligned<const int, 2> page_table;
  int64_t ratio;
  Optional<Unaligned<const int, 2>> candidates;
  Strided<bf16, 2> scores;
  int64_t sms;
};

extern "C" int index_scores(const IndexScoresArgs& a, cudaStream_t stream) {
  const auto field = [&](int index) { return a.row_table.data + index * a.row_table.stride[0]; };
  Params p{a.queries.data, a.weights.data, field(0), field(1), field(2), field(3), a.page_table.data};
  p.candidates = a.candidates.data, p.pool = a.pool.data, p.scores = a.scores.data;
  p.weights_stride = a.weights.stride[0], p.table_stride = a.page_table.stride[0];
  p.candidates_stride = a.candidates.stride[0], p.scores_stride = a.scores.stride[0];
  p.rows = a.scores.size[0], p.columns = a.scores.size[1], p.ratio = a.ratio;
  p.weight_scale = 1 / std::sqrt(double(SETS * HEADS * DIM));
  const int per_page = a.pool.size[1];
  if (a.queries.size[1] != SETS * HEADS || per_page & (per_page - 1)) return cudaErrorInvalidValue;
  p.page_shift = __builtin_ctz(per_page < PIECE ? per_page : per_page / PIECE);
  const LaunchConfig config{dim3(BLOCKS_PER_SM * a.sms), dim3(THREADS), sizeof(Shared)};
  return launch(per_page < PIECE ? score<true> : score<false>, config, stream, p);
}
