// The best entries or blocks of each row of bfloat16 scores, ascending, with ties to the lowest index.
//
// Each block holds CAPACITY keys of 16 bits in registers for a radix select, whatever the scores are. The blocks of a
// cluster add up their histograms, so a row that fits them all takes one select.
//
// In a longer row, the k best columns lie within the k spans whose maxima are best, under the same rule for ties. So it
// is read once, for the maxima of wide spans; the chosen spans are cut into narrower ones, and so on.
#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include "launch.cuh"
#include "pipeline.cuh"
#include "warp.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, BLOCKS_PER_SM = 4;
constexpr int BINS = 256, MAX_RANKS = 8;
static_assert(THREADS == BINS && WARPS == MAX_RANKS, "a thread reduces each bin, and a warp sends to each rank");
constexpr int LOADS = 4;  // that a thread has in flight
constexpr int CAPACITY = 8192, MAX_PICKS = 2048;
constexpr int VECTOR = 8, VECTOR_SHIFT = 3;  // columns in one load, which is also a candidate block
constexpr int MAX_OWN = CAPACITY / THREADS;  // keys of one thread
constexpr uint32_t BOTH = 0x10001;  // copies a key into both halves of a word
constexpr uint32_t NEWEST = 0xFFFE;  // a key above any score's, with room for one more
constexpr int WHOLE_ROW_SHIFT = 30;
constexpr int MIN_CLUSTER_COLUMNS = 2 * CAPACITY;  // a cluster shares the first level of longer rows

struct Params {
  const bf16* scores;
  const int *positions, *candidates;
  int* picks;
  int64_t scores_stride, candidates_stride;
  int columns, ratio, count;
};

struct Shared {
  alignas(16) uint16_t keys[CAPACITY];
  alignas(16) int bins[2][BINS + 4];  // for each pass; the keys that are ruled out share one more bin
  alignas(16) uint16_t sent_bins[2][MAX_RANKS][BINS];
  alignas(16) int reduced_bins[BINS];
  Mbarrier sent[2];
  int starts[2][MAX_PICKS];  // the chosen spans' first columns, for this level and the next
  int warp_counts[WARPS], earlier_counts[WARPS];
};

// The first blocks of a cluster, which hold consecutive keys of one select.
struct Team {
  int rank, size;
};

// The spans of 2^span_shift columns that may still hold picks, to be cut into parts of 2^part_shift.
struct Level {
  const int* starts;  // null for the whole row
  int columns, span_shift, part_shift;

  // The parts are the narrowest whose keys fit in `blocks` blocks.
  __device__ Level(const int* starts, int columns, int span_shift, int final_shift, int blocks = 1)
      : starts(starts), columns(columns), span_shift(span_shift) {
    const int fills = (columns - 1) / CAPACITY / blocks;
    part_shift = columns <= CAPACITY ? final_shift : max(VECTOR_SHIFT, 32 - __clz(fills));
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
__device__ __forceinline__ int load_scores(const bf16* row, int seen, const Level& level, int offset,
                                           uint4& scores) {
  const int column = offset < level.columns ? level.column(offset) : seen;
  scores = column < seen ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
  return seen - column;
}

// Writes the keys of a level whose parts are single columns.
__device__ __forceinline__ void gather_columns(const bf16* row, int seen, const Level& level, uint16_t* keys) {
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

// Writes the keys of `count` wider parts from part `first` on. Both are multiples of eight.
template <bool BLOCKS>
__device__ __forceinline__ void gather_maxima(const bf16* row, int seen, const Level& level, uint16_t* keys,
                                              int first, int count) {
  constexpr int STRIDE = THREADS * VECTOR;
  const int lanes = (1 << level.part_shift) / VECTOR, skipped = first << level.part_shift;
  for (int base = 0; base < count << level.part_shift; base += LOADS * STRIDE) {
    const int own = base + threadIdx.x * VECTOR;
    uint4 scores[LOADS];
    int left[LOADS];
    uint32_t pairs[LOADS / 2];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) left[i] = load_scores(row, seen, level, skipped + own + i * STRIDE, scores[i]);
#pragma unroll
    for (int i = 0; i < LOADS; i += 2) pairs[i / 2] = vector_keys<BLOCKS>(scores + i, left + i);
#pragma unroll 1
    for (int lane = 1; lane < lanes; lane *= 2)
#pragma unroll
      for (uint32_t& pair : pairs) pair = __vmaxu2(pair, __shfl_xor_sync(ALL_LANES, pair, lane));
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (const int part = (own + i * STRIDE) >> level.part_shift; part < count && (threadIdx.x & (lanes - 1)) == 0)
        keys[part] = pairs[i / 2] >> i % 2 * 16;
  }
}

// The bin that holds the `wanted`-th largest key. Takes the keys in higher bins off `wanted`.
__device__ __forceinline__ int find_bin(const int* bins, int& wanted) {
  const int4* own = reinterpret_cast<const int4*>(bins) + 62 - threadIdx.x % 32 * 2;
  const int4 low = own[0], high = own[1];
  const int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w, through = warp_inclusive_sum(sum);
  const int lane = __popc(__ballot_sync(ALL_LANES, through < wanted));
  int above = through - sum, skipped = 0, passed = above;
  const int counts[7] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y};
#pragma unroll
  for (int i = 0; i < 7; ++i)
    if ((above += counts[i]) < wanted) passed = above, skipped = i + 1;
  const int found = __shfl_sync(ALL_LANES, passed * 8 + skipped, lane);
  wanted -= found / 8;
  return BINS - 1 - lane * 8 - found % 8;
}

// Two bits for each of eight keys, in order: 2 above the threshold, 1 at it and 0 below.
__device__ __forceinline__ uint32_t compare(const uint32_t* pairs, uint32_t threshold) {
  const uint32_t below = (threshold - 1) * BOTH, above = (threshold + 1) * BOTH;
  uint32_t marks = 0 - below * 0x1111;
#pragma unroll
  for (int i = 0; i < 4; ++i) marks += __vminu2(__vmaxu2(pairs[i], below), above) << 4 * i;
  return (marks | marks >> 14) & 0xFFFF;
}

// Once the block has counted its keys in this pass: the whole team's bins. Thread b learns how many keys the earlier
// blocks have in bin b.
__device__ __forceinline__ const int* reduce_bins(Shared& shared, int pass, Team team, int& earlier) {
  __syncthreads();
  if (team.size == 1) return shared.bins[pass];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp < team.size) {
    const int4* own = reinterpret_cast<const int4*>(shared.bins[pass]) + 2 * lane;
    const auto pack = [](int low, int high) { return __int_as_float(low | high << 16); };
    const int4 low = own[0], high = own[1];
    st_async(reinterpret_cast<float4*>(shared.sent_bins[pass][team.rank]) + lane,
                 {pack(low.x, low.y), pack(low.z, low.w), pack(high.x, high.y), pack(high.z, high.w)},
                 shared.sent[pass], warp);
  }
  if (threadIdx.x == 0) shared.sent[pass].arrive_expect_tx(team.size * sizeof(shared.sent_bins[0][0]));
  shared.sent[pass].wait(0);
  int total = 0;
#pragma unroll
  for (int rank = 0; rank < MAX_RANKS; ++rank) {
    if (rank == team.rank) earlier = total;
    if (rank < team.size) total += shared.sent_bins[pass][rank][threadIdx.x];
  }
  shared.reduced_bins[threadIdx.x] = total;
  __syncthreads();
  return shared.reduced_bins;
}

// Calls emit(i, chosen, place) for each of a thread's OWN adjacent keys. The team's `count` best are chosen, and their
// places ascend with their indices. Keys past the first `held` are 0.
template <int OWN, typename Emit>
__device__ __forceinline__ void radix_select(Shared& shared, const uint32_t* pairs, int held, int count, Team team,
                                       Emit emit) {
  constexpr int WORDS = OWN / 16;
  constexpr uint32_t BETTER = 0xAAAAAAAA;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool busy = warp * 32 * OWN < held || team.size > 1;
  uint32_t marks[WORDS] = {};
  int wanted = count, high = 0, earlier_high = 0, earlier_low = 0;
  int before = 0;  // the better keys before this thread's in the upper half, and the tied ones in the lower
  if (busy)
#pragma unroll
    for (int i = 0; i < OWN; ++i) atomicAdd(&shared.bins[0][permute(pairs[i / 2], 0, i % 2 ? 0x4443 : 0x4441)], 1);
  const int* bins = reduce_bins(shared, 0, team, earlier_high);
  if (busy) {
    high = find_bin(bins, wanted);
#pragma unroll
    for (int i = 0; i < OWN / 2; ++i) {
      const uint32_t offsets = __vminu2(pairs[i] ^ high * (BOTH << 8), BINS * BOTH) * sizeof(int);
      atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(shared.bins[1]) + (offsets & 0xFFFF)), 1);
      atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(shared.bins[1]) + (offsets >> 16)), 1);
    }
  }
  bins = reduce_bins(shared, 1, team, earlier_low);
  if (busy) {
    const int low = find_bin(bins, wanted), bin = threadIdx.x;
    int counts = 0;
#pragma unroll
    for (int i = 0; i < OWN; i += VECTOR) marks[i / 16] |= compare(pairs + i / 2, high << 8 | low) << 2 * (i % 16);
#pragma unroll
    for (const uint32_t word : marks) counts += __popc(word & BETTER) << 16 | __popc(word & ~BETTER);
    const int through = warp_inclusive_sum(counts);
    if (lane == 31) shared.warp_counts[warp] = through;
    before = through - counts;
    if (team.rank > 0) {
      const int better = (bin > high ? earlier_high : 0) + (bin > low ? earlier_low : 0);
      shared.earlier_counts[warp] = __reduce_add_sync(ALL_LANES, better << 16 | (bin == low ? earlier_low : 0));
    }
  }
  __syncthreads();
  if (busy) {
    const int earlier = team.rank > 0 && lane < WARPS ? shared.earlier_counts[lane] : 0;
    before += __reduce_add_sync(ALL_LANES, earlier + (lane < warp ? shared.warp_counts[lane] : 0));
    int ties = wanted - (before & 0xFFFF), place = (before >> 16) + min(before & 0xFFFF, wanted);
#pragma unroll
    for (uint32_t& word : marks)
#pragma unroll 1
      for (uint32_t tied = word & ~BETTER; tied && ties > 0; tied &= tied - 1, --ties) word += tied & -tied;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const uint32_t chosen = marks[i / 16] >> (2 * (i % 16) + 1) & 1;
      emit(i, chosen, place);
      place += chosen;
    }
  }
}

// The block holds the keys of `held` parts from part `first` on. Writes the team's `count` best parts to `chosen`.
template <int OWN>
__device__ __forceinline__ void select_parts(Shared& shared, int first, int held, int count, Team team, int* chosen) {
  const int own = threadIdx.x * OWN;
  alignas(16) uint32_t pairs[OWN / 2] = {};
#pragma unroll
  for (int i = 0; i < OWN; i += VECTOR)
    if (own + i < held) *reinterpret_cast<uint4*>(pairs + i / 2) = *reinterpret_cast<uint4*>(shared.keys + own + i);
  radix_select<OWN>(shared, pairs, held, count, team, [&](int i, uint32_t is_chosen, int place) {
    if (is_chosen) chosen[place] = first + own + i;
  });
}

__device__ __forceinline__ void clear_bins(Shared& shared) {
  for (int i = threadIdx.x; i < 2 * BINS; i += THREADS) shared.bins[i / BINS][i % BINS] = 0;
}

// What one row sees, and where its picks go.
struct Row {
  const bf16* scores;
  const int* blocks;  // null if columns are entries
  int* picks;
  int seen;

  __device__ Row(const Params& p, int64_t row)
      : scores(p.scores + row * p.scores_stride), picks(p.picks + row * p.count) {
    // Candidates are all blocks until there are too many, and then end in the newest, which may be partly seen.
    const int visible = (p.positions[row] + 1) / p.ratio;
    blocks = p.candidates && visible > p.columns ? p.candidates + row * p.candidates_stride : nullptr;
    seen = blocks ? p.columns - (-visible & (VECTOR - 1)) : min(visible, p.columns);
  }

  __device__ int entry(int column) const {
    return blocks ? blocks[column / VECTOR] * VECTOR + column % VECTOR : column;
  }
};

// The compiler would branch around the store and its address, and lanes that part ways take turns.
__device__ __forceinline__ void store_if(uint32_t wanted, int* to, int value) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p st.global.u32 [%0], %1;\n}" ::"l"(to), "r"(value),
               "r"(wanted));
}

// Picks from a row that the team can hold whole.
template <int OWN>
__device__ __forceinline__ void pick_at_once(Shared& shared, const Row& row, int count, Team team) {
  const int first = (team.rank * THREADS + threadIdx.x) * OWN;
  uint4 vectors[OWN / VECTOR];
  int entries[OWN / VECTOR];
#pragma unroll
  for (int i = 0; i < OWN / VECTOR; ++i)
    vectors[i] = first + i * VECTOR < row.seen ? reinterpret_cast<const uint4*>(row.scores + first)[i] : uint4{};
#pragma unroll
  for (int i = 0; i < OWN / VECTOR; ++i) entries[i] = first + i * VECTOR < row.seen ? row.entry(first + i * VECTOR) : 0;
#pragma unroll
  for (int i = 0; i < OWN / VECTOR; ++i) vectors[i] = entry_keys(vectors[i], row.seen - first - i * VECTOR);
  const auto emit = [&](int i, uint32_t chosen, uint32_t place) {
    store_if(chosen, row.picks + place, entries[i / VECTOR] + i % VECTOR);
  };
  radix_select<OWN>(shared, reinterpret_cast<uint32_t*>(vectors), row.seen, count, team, emit);
}

// Narrows down the row level by level. The cluster shares the first level, and leaves the rest to its first block.
template <bool BLOCKS>
__device__ __forceinline__ void pick_by_levels(Shared& shared, const Row& row, int count) {
  constexpr int FINAL_SHIFT = BLOCKS ? VECTOR_SHIFT : 0;
  Team team{int(blockIdx.y), row.seen > MIN_CLUSTER_COLUMNS ? int(gridDim.y) : 1};
  if (team.rank >= team.size) return;
  Level level(nullptr, row.seen, WHOLE_ROW_SHIFT, FINAL_SHIFT, team.size);
  for (int depth = 0;; ++depth, team.size = 1) {
    const int held = ((level.parts() - 1) / team.size + VECTOR) & -VECTOR, first = team.rank * held;
    if (!BLOCKS && level.part_shift == 0) gather_columns(row.scores, row.seen, level, shared.keys);
    else gather_maxima<BLOCKS>(row.scores, row.seen, level, shared.keys, first, held);
    __syncthreads();
    int* chosen = shared.starts[depth % 2];
    const bool last = level.part_shift == FINAL_SHIFT;
    const bool direct = BLOCKS && last && depth == 0;  // the parts are the row's blocks, so the chosen are the picks
    int* common = team.size > 1 ? cooperative_groups::this_cluster().map_shared_rank(chosen, 0) : chosen;
    if (direct) common = row.picks;
    if (held <= CAPACITY / 2) select_parts<MAX_OWN / 2>(shared, first, held, count, team, common);
    else select_parts<MAX_OWN>(shared, first, held, count, team, common);
    if (direct) return;
    if (team.size > 1) cluster_sync();
    else __syncthreads();
    if (team.rank > 0) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int column = level.column(chosen[i] << level.part_shift);
      if (last) row.picks[i] = row.entry(column >> FINAL_SHIFT);
      else chosen[i] = column;
    }
    if (last) return;
    clear_bins(shared);
    __syncthreads();
    level = Level(chosen, count << level.part_shift, level.part_shift, FINAL_SHIFT);
  }
}

template <bool BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) pick(const __grid_constant__ Params p) {
  constexpr int PICK_COLUMNS = BLOCKS ? VECTOR : 1;
  __shared__ Shared shared;
  const int64_t index = gridDim.x - 1 - blockIdx.x;  // a prompt's longest rows start first
  clear_bins(shared);
  if (gridDim.y > 1 && threadIdx.x < 2) shared.sent[threadIdx.x].init(1), fence_barrier_init();
  __syncthreads();
  if (gridDim.y > 1) cluster_sync_relaxed();  // a block must have started before others write to it
  pdl_wait();
  pdl_launch_dependents();  // any sooner, and waiting blocks would crowd this kernel's onto few SMs

  const Row row(p, index);
  const Team team{int(blockIdx.y), (row.seen + CAPACITY - 1) / CAPACITY};
  if (row.seen <= p.count * PICK_COLUMNS) {
#pragma unroll 1
    for (int i = threadIdx.x; i < p.count && team.rank == 0; i += THREADS)
      row.picks[i] = i * PICK_COLUMNS < row.seen ? row.entry(i) : -1;
  } else if (!BLOCKS && row.seen <= CAPACITY / 2) {
    if (team.rank == 0) pick_at_once<MAX_OWN / 2>(shared, row, p.count, Team{0, 1});
  } else if (!BLOCKS && team.size <= gridDim.y) {
    if (team.rank < team.size) pick_at_once<MAX_OWN>(shared, row, p.count, team);
  } else {
    pick_by_levels<BLOCKS>(shared, row, p.count);
  }
}

struct IndexPicksArgs {
  Strided<const bf16, 2> scores;
  Unaligned<const int, 1> positions;
  int64_t ratio;
  Optional<Unaligned<const int, 2>> candidates;
  Contiguous<int, 2> picks;
  int64_t as_blocks;
  int64_t cluster;
};

extern "C" int index_picks(const IndexPicksArgs& a, cudaStream_t stream) {
  Params p{a.scores.data, a.positions.data, a.candidates.data, a.picks.data};
  p.scores_stride = a.scores.stride[0], p.candidates_stride = a.candidates.stride[0];
  p.columns = a.scores.size[1], p.ratio = a.ratio, p.count = a.picks.size[1];
  const LaunchConfig config{dim3(a.picks.size[0], a.cluster), dim3(THREADS), 0, dim3(1, a.cluster)};
  return launch(a.as_blocks ? pick<true> : pick<false>, config, stream, p);
}
