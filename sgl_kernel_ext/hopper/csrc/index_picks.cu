// The best entries or blocks of each row of bfloat16 scores, ascending, with ties to the lowest index.
//
// The k best columns lie within the k spans whose maxima are best, under the same rule for ties. So a long row is read
// once, for the maxima of wide spans; the chosen spans are cut into narrower ones, and so on. Each level is a radix
// select among at most CAPACITY keys of 16 bits, whatever the scores are.
#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include "launch.cuh"
#include "pipeline.cuh"
#include "warp.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, RESIDENT = 4;
constexpr int LOADS = 4;  // that a thread has in flight
constexpr int CAPACITY = 8192, MOST_PICKS = 2048;
constexpr int VECTOR = 8, VECTOR_SHIFT = 3;  // columns in one load, which is also a candidate block
constexpr uint32_t BOTH = 0x10001;  // copies a key into both halves of a word
constexpr uint32_t NEWEST = 0xFFFE;  // a key above any score's, with room for one more
constexpr int WHOLE_ROW_SHIFT = 30;
constexpr int LEAST_SHARED = 2 * CAPACITY;  // a cluster shares the reading of rows with more columns than this

struct Problem {
  const __nv_bfloat16* scores;
  const int *positions, *candidates;
  int* picks;
  int64_t scores_stride, candidates_stride;
  int columns, ratio, count;
};

struct Shared {
  alignas(16) uint16_t keys[CAPACITY];
  alignas(16) int bins[2][256 + 4];  // the keys that are out of the race share one more bin
  int starts[2][MOST_PICKS];  // the chosen spans' first columns, for this level and the next
  int warp_counts[WARPS];
};

// The spans of 2^span_shift columns that are still in the race, to be cut into parts of 2^part_shift.
struct Level {
  const int* starts;  // null for the whole row
  int columns, span_shift, part_shift;

  __device__ Level(const int* starts, int columns, int span_shift, int final_shift)
      : starts(starts), columns(columns), span_shift(span_shift) {
    part_shift = columns <= CAPACITY ? final_shift : max(VECTOR_SHIFT, 32 - __clz((columns - 1) / CAPACITY));
  }

  __device__ int parts() const { return ((columns - 1) >> part_shift) + 1; }

  // The row's column at this offset into the spans.
  __device__ int column(int offset) const {
    return starts ? starts[offset >> span_shift] + (offset & ((1 << span_shift) - 1)) : offset;
  }
};

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) { return reinterpret_cast<__nv_bfloat162&>(bits); }

// Two scores as unsigned keys in the same order, all above 0. NaN and -0 count as 0.
__device__ __forceinline__ uint32_t to_keys(__nv_bfloat162 pair) {
  const uint32_t bits = reinterpret_cast<uint32_t&>(pair) & __hne2_mask(pair, as_pair(0));
  return bits ^ (permute(bits, 0, 0xBB99) | 0x80008000);
}

// The keys of eight columns, of which only the first `seen` count.
__device__ __forceinline__ uint4 entry_keys(uint4 scores, int seen) {
  uint32_t keys[4] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) keys[i] = to_keys(as_pair(keys[i]));
  if (seen < VECTOR)
#pragma unroll
    for (int i = 0; i < 4; ++i) keys[i] &= __funnelshift_lc(~0u, 0, max(16 * seen - 32 * i, 0));
  return {keys[0], keys[1], keys[2], keys[3]};
}

// The keys of two vectors, each taken as a whole. As a block, the newest beats all others.
template <bool BLOCKS>
__device__ __forceinline__ uint32_t vector_keys(const uint4* scores, const int* seen) {
  if constexpr (BLOCKS) {
    __nv_bfloat162 best[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      best[i] = __hmax2_nan(__hmax2_nan(as_pair(scores[i].x), as_pair(scores[i].y)),
                            __hmax2_nan(as_pair(scores[i].z), as_pair(scores[i].w)));
    uint32_t keys = to_keys(__hmax2_nan(__lows2bfloat162(best[0], best[1]), __highs2bfloat162(best[0], best[1])));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (seen[i] <= VECTOR) keys = (keys & ~(0xFFFFu << 16 * i)) | (seen[i] > 0 ? NEWEST << 16 * i : 0);
    return keys;
  } else {
    uint32_t best[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 keys = entry_keys(scores[i], seen[i]);
      best[i] = __vmaxu2(__vimax3_u16x2(keys.x, keys.y, keys.z), keys.w);
    }
    return __vmaxu2(permute(best[0], best[1], 0x5410), permute(best[0], best[1], 0x7632));
  }
}

// Loads the eight scores at this offset into the level, and returns how many columns are seen from there on.
__device__ __forceinline__ int load_scores(const __nv_bfloat16* row, int seen, const Level& level, int offset,
                                           uint4& scores) {
  const int column = offset < level.columns ? level.column(offset) : seen;
  scores = column < seen ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
  return seen - column;
}

// Writes the keys of a level whose parts are single columns.
__device__ __forceinline__ void gather_columns(const __nv_bfloat16* row, int seen, const Level& level, uint16_t* keys) {
  constexpr int STRIDE = THREADS * VECTOR, DEPTH = CAPACITY / STRIDE;
  uint4 scores[DEPTH];
  int left[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) left[i] = load_scores(row, seen, level, i * STRIDE + threadIdx.x * VECTOR, scores[i]);
#pragma unroll
  for (int i = 0; i < DEPTH; ++i)
    if (i * STRIDE < level.columns)
      reinterpret_cast<uint4*>(keys)[i * THREADS + threadIdx.x] = entry_keys(scores[i], left[i]);
}

// Writes the keys of a level whose parts are wider. Blocks `rank` of `ranks` take turns.
template <bool BLOCKS>
__device__ __forceinline__ void gather_maxima(const __nv_bfloat16* row, int seen, const Level& level, uint16_t* keys,
                                              int rank, int ranks) {
  const int stride = ranks * THREADS * VECTOR, lanes = (1 << level.part_shift) / VECTOR;
  const int padded = (level.parts() + VECTOR - 1) & -VECTOR;  // keys are read eight at a time
  for (int base = rank * THREADS * VECTOR; base < level.columns; base += LOADS * stride) {
    const int first = base + threadIdx.x * VECTOR;
    uint4 scores[LOADS];
    int left[LOADS];
    uint32_t pairs[LOADS / 2];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) left[i] = load_scores(row, seen, level, first + i * stride, scores[i]);
#pragma unroll
    for (int i = 0; i < LOADS; i += 2) pairs[i / 2] = vector_keys<BLOCKS>(scores + i, left + i);
#pragma unroll 1
    for (int lane = 1; lane < lanes; lane *= 2)
#pragma unroll
      for (uint32_t& pair : pairs) pair = __vmaxu2(pair, __shfl_xor_sync(ALL_LANES, pair, lane));
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if ((first + i * stride) >> level.part_shift < padded && (threadIdx.x & (lanes - 1)) == 0)
        keys[(first + i * stride) >> level.part_shift] = pairs[i / 2] >> i % 2 * 16;
  }
}

// The bin that holds the `wanted`-th largest key. Takes the keys in higher bins off `wanted`.
__device__ __forceinline__ int find_bin(const int* bins, int& wanted) {
  const int4* own = reinterpret_cast<const int4*>(bins) + 62 - threadIdx.x % 32 * 2;
  const int4 low = own[0], high = own[1];
  const int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w, through = running_sum(sum);
  const int lane = __popc(__ballot_sync(ALL_LANES, through < wanted));
  int above = through - sum, skipped = 0, passed = above;
  const int counts[7] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y};
#pragma unroll
  for (int i = 0; i < 7; ++i)
    if ((above += counts[i]) < wanted) passed = above, skipped = i + 1;
  const int found = __shfl_sync(ALL_LANES, passed * 8 + skipped, lane);
  wanted -= found / 8;
  return 255 - lane * 8 - found % 8;
}

// Two bits for each of eight keys, in order: 2 above the cut, 1 at it and 0 below.
__device__ __forceinline__ uint32_t compare(const uint32_t* pairs, uint32_t cut) {
  const uint32_t below = (cut - 1) * BOTH, above = (cut + 1) * BOTH;
  uint32_t marks = 0 - below * 0x1111;
#pragma unroll
  for (int i = 0; i < 4; ++i) marks += __vminu2(__vmaxu2(pairs[i], below), above) << 4 * i;
  return (marks | marks >> 14) & 0xFFFF;
}

// Writes the indices of the `count` best of the level's keys to `chosen`, ascending. A thread has OWN adjacent keys.
template <int OWN>
__device__ __forceinline__ void choose(Shared& shared, int parts, int count, int* chosen) {
  constexpr int WORDS = OWN / 16;
  constexpr uint32_t BETTER = 0xAAAAAAAA;
  const int first = threadIdx.x * OWN;
  const bool busy = threadIdx.x / 32 * 32 * OWN < parts;
  alignas(16) uint32_t pairs[OWN / 2] = {}, marks[WORDS] = {};
  int wanted = count, high = 0, before = 0;
  if (busy) {
#pragma unroll
    for (int i = 0; i < OWN; i += VECTOR)
      if (first + i < parts)
        *reinterpret_cast<uint4*>(pairs + i / 2) = *reinterpret_cast<uint4*>(shared.keys + first + i);
#pragma unroll
    for (int i = 0; i < OWN; ++i) atomicAdd(&shared.bins[0][permute(pairs[i / 2], 0, i % 2 ? 0x4443 : 0x4441)], 1);
  }
  __syncthreads();
  if (busy) {
    high = find_bin(shared.bins[0], wanted) << 8;
#pragma unroll
    for (const uint32_t pair : pairs) {
      const uint32_t offsets = __vminu2(pair ^ high * BOTH, 256 * BOTH) * sizeof(int);
      atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(shared.bins[1]) + (offsets & 0xFFFF)), 1);
      atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(shared.bins[1]) + (offsets >> 16)), 1);
    }
  }
  __syncthreads();
  if (busy) {
    const uint32_t cut = high | find_bin(shared.bins[1], wanted);
    int counts = 0;
#pragma unroll
    for (int i = 0; i < OWN; i += VECTOR) marks[i / 16] |= compare(pairs + i / 2, cut) << 2 * (i % 16);
#pragma unroll
    for (const uint32_t word : marks) counts += __popc(word & BETTER) << 16 | __popc(word & ~BETTER);
    const int through = running_sum(counts);
    if (threadIdx.x % 32 == 31) shared.warp_counts[threadIdx.x / 32] = through;
    before = through - counts;
  }
  __syncthreads();
  if (busy) {
    const int lane = threadIdx.x % 32;
    before += __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? shared.warp_counts[lane] : 0);
    int ties = wanted - (before & 0xFFFF);
    chosen += (before >> 16) + min(before & 0xFFFF, wanted);
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
#pragma unroll 1
      for (uint32_t tied = marks[word] & ~BETTER; tied && ties > 0; tied &= tied - 1, --ties)
        marks[word] += tied & -tied;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (marks[word] & 2u << 2 * i) *chosen++ = first + 16 * word + i;
    }
  }
}

__device__ __forceinline__ void clear_bins(Shared& shared) {
  for (int i = threadIdx.x; i < 2 * 256; i += THREADS) shared.bins[i / 256][i % 256] = 0;
}

template <bool BLOCKS>
__global__ void __launch_bounds__(THREADS, RESIDENT) pick(const __grid_constant__ Problem p) {
  constexpr int FINAL_SHIFT = BLOCKS ? VECTOR_SHIFT : 0;
  __shared__ Shared shared;
  const int rank = blockIdx.y, ranks = gridDim.y;
  const int64_t row = gridDim.x - 1 - blockIdx.x;  // a prompt's longest rows start first
  release_successor();
  clear_bins(shared);
  if (ranks > 1) sync_cluster();  // a block must have started before others write to it
  await_predecessors();

  // Candidates are all blocks until there are too many, and then end in the newest, which may be partly seen.
  const int visible = (p.positions[row] + 1) / p.ratio;
  const int* blocks = p.candidates && visible > p.columns ? p.candidates + row * p.candidates_stride : nullptr;
  const int seen = blocks ? p.columns - (-visible & (VECTOR - 1)) : min(visible, p.columns);
  const bool together = ranks > 1 && seen > LEAST_SHARED;
  if (rank > 0 && !together) return;
  const __nv_bfloat16* scores = p.scores + row * p.scores_stride;
  const auto write = [&](int i, int pick) {
    p.picks[row * p.count + i] = blocks && pick >= 0 ? blocks[pick / VECTOR] * VECTOR + pick % VECTOR : pick;
  };
  if (seen <= p.count << FINAL_SHIFT) {
#pragma unroll 1
    for (int i = threadIdx.x; i < p.count; i += THREADS) write(i, i << FINAL_SHIFT < seen ? i : -1);
    return;
  }

  Level level(nullptr, seen, WHOLE_ROW_SHIFT, FINAL_SHIFT);
  for (int depth = 0;; ++depth) {
    const bool split = together && depth == 0;
    uint16_t* keys = split ? cooperative_groups::this_cluster().map_shared_rank(shared.keys, 0) : shared.keys;
    if (!BLOCKS && level.part_shift == 0) gather_columns(scores, seen, level, shared.keys);
    else gather_maxima<BLOCKS>(scores, seen, level, keys, rank, split ? ranks : 1);
    if (split) sync_cluster();
    else __syncthreads();
    if (rank > 0) return;
    int* chosen = shared.starts[depth % 2];
    if (level.parts() <= CAPACITY / 2) choose<CAPACITY / 2 / THREADS>(shared, level.parts(), p.count, chosen);
    else choose<CAPACITY / THREADS>(shared, level.parts(), p.count, chosen);
    __syncthreads();
    const bool last = level.part_shift == FINAL_SHIFT;
#pragma unroll 1
    for (int i = threadIdx.x; i < p.count; i += THREADS) {
      const int column = level.column(chosen[i] << level.part_shift);
      if (last) write(i, column >> FINAL_SHIFT);
      else chosen[i] = column;
    }
    if (last) return;
    clear_bins(shared);
    __syncthreads();
    level = Level(chosen, p.count << level.part_shift, level.part_shift, FINAL_SHIFT);
  }
}

extern "C" int index_picks(const __nv_bfloat16* scores, int64_t scores_stride, const int* positions, int64_t ratio,
                           const int* candidates, int64_t candidates_stride, int* picks, int64_t rows, int64_t columns,
                           int64_t count, int64_t as_blocks, int64_t ranks, cudaStream_t stream) {
  const Problem p{scores, positions, candidates, picks, scores_stride, candidates_stride,
                  int(columns), int(ratio), int(count)};
  const LaunchShape shape{dim3(rows, ranks), dim3(THREADS), 0, dim3(1, ranks)};
  return launch(as_blocks ? pick<true> : pick<false>, shape, stream, p);
}
