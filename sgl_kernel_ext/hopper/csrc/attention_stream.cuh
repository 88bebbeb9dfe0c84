// Attention for many rows. Each block takes 64 heads, and streams its rows' tiles through four warpgroups: one unpacks
// them, one runs QK and the softmax, and two run PV, for half of the features each.
//
// With BLOCKS = 2, a cluster has a single row, and each block half of its features. The first begins each logit's sum
// and the second continues it, then sends the weights back. So the order of summation is that of one block.
#pragma once
#include "attention_tiles.cuh"
#include "linear_input.cuh"

namespace stream {

constexpr int kHeads = 64;
constexpr int kThreads = 512;
constexpr int kSlots = 4;         // for half tiles
constexpr int kRowsInFlight = 4;  // a row is located one ahead of its sums, and the other half's may be two behind
using Slot = PipelineState<kSlots>;
using Stage = PipelineState<2>;

// What the QK warps hand to the PV warps with a tile.
struct alignas(16) Scores {
  float rescales[kHeads];  // for the sums so far, since a maximum may have risen
  float2 softmax[kHeads];  // row_max and row_sum, with a row's last tile
  Mbarrier ready, consumed;
};

struct Shared {
  HalfTile slots[kSlots];
  union {
    HalfTile queries;         // their first half; the second stays in registers, which spares bandwidth here
    float4 inbox[2][8][128];  // in a pair, the first block's logits, thread by thread
  };
  uint8_t weights[2][kPanelBytes];
  RowEntries entries[kRowsInFlight];
  Scores scores[2];
  float sink[kHeads];
  Mbarrier located[kRowsInFlight], unpacked[kSlots], freed[kSlots], delivered[2];
};

static_assert(sizeof(Shared) <= 195 * 1024, "any more leaves too little L1 cache for the loads in flight");

// The segments of this block's rows.
struct RowCursor {
  unsigned turn = 0, ended = 0, segment = 0;  // the segments and the rows so far, and the segment within the row

  __device__ __forceinline__ int index() const { return blockIdx.x + (kSegments ? ended : turn) * gridDim.x; }
  __device__ __forceinline__ RowCursor next(bool continues) const {
    return {turn + 1, ended + !continues, continues ? segment + 1 : 0};
  }
  __device__ __forceinline__ unsigned zero() const { return turn >> 31; }  // which the compiler cannot know
  __device__ __forceinline__ RowEntries& entries(Shared& s) const { return s.entries[turn % kRowsInFlight]; }
  __device__ __forceinline__ Mbarrier& located(Shared& s) const { return s.located[turn % kRowsInFlight]; }
  __device__ __forceinline__ void await_entries(Shared& s) const { located(s).wait(turn / kRowsInFlight % 2); }
};

__device__ __forceinline__ unsigned first_head() { return blockIdx.z * kHeads; }

// The block's heads of a row's queries.
__device__ __forceinline__ const bf16* queries_of(const Params& p, int row) {
  return p.q + row * p.q_stride + first_head() * kHeadDim;
}

// In an MMA's result, a thread holds this head and the one 8 further on.
__device__ __forceinline__ unsigned own_head() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

template <int HALF>
__device__ __forceinline__ void unpack_mixed(const Params& p, Shared& s, const RowEntries& row, int tile, Slot& slot) {
  MixedHalf<HALF> half;
  half.load(p, row, tile);
  s.freed[slot.stage].wait(slot.parity ^ 1);
  half.unpack(s.slots[slot.stage]);
  s.unpacked[slot.stage].arrive();
  slot.advance();
}

// As `unpack_rows`. The registers hold only one half tile of these wider records.
template <int BLOCKS>
__device__ __forceinline__ void unpack_mixed_rows(const Params& p, Shared& s) {
  Slot slot;
  for (RowCursor row; row.index() < p.rows; row = row.next(row.entries(s).continues())) {
    const RowEntries& entries = row.entries(s);
    row.await_entries(s);
    const int tiles = entries.count_tiles(p);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if (BLOCKS == 1 || blockIdx.y == 0) unpack_mixed<0>(p, s, entries, tile, slot);
      if (BLOCKS == 1 || blockIdx.y == 1) unpack_mixed<1>(p, s, entries, tile, slot);
    }
  }
}

// The QK warps publish the tiles to the tensor cores: here, that fence would wait for the loads in flight.
template <int BLOCKS>
__device__ __forceinline__ void unpack_rows(const Params& p, Shared& s) {
  // Two half tiles are in flight: those of one tile, or in a pair the block's own of two tiles.
  const auto half = [](int i) { return BLOCKS == 1 ? i : int(blockIdx.y); };
  Slot slot;
  for (RowCursor row; row.index() < p.rows; ++row.turn) {
    const RowEntries& entries = row.entries(s);
    row.await_entries(s);
    int tile = 0;
#pragma unroll 1
    for (; tile < p.window_tiles; ++tile) {
#pragma unroll 1
      for (int i = 0; i < 2 / BLOCKS; ++i, slot.advance()) {
        Q8Piece pieces[4];
        load_recent(pieces, entries, tile, half(i));
        s.freed[slot.stage].wait(slot.parity ^ 1);
        unpack(pieces, s.slots[slot.stage]);
        s.unpacked[slot.stage].arrive();
      }
    }
    const int tiles = entries.count_tiles(p);
    if (tile >= tiles) continue;
    Q4Piece pieces[2][4];
    // Loads share one counter, so waiting for some is waiting for all. Each half's loads are therefore made to depend
    // on the other's arrival; else the compiler would wait for them as soon as they had been issued.
    const auto arrived = [&](int i) {
      uint32_t bits = 0;
      for (const Q4Piece& piece : pieces[i]) bits |= piece.codes.x | piece.scales;
      return int(bits & row.zero());
    };
    load_picked(pieces[0], p, own_picks(p, entries, tile), half(0));
    load_picked(pieces[1], p, own_picks(p, entries, min(tile + BLOCKS - 1, tiles - 1) + arrived(0)), half(1));
#pragma unroll 1
    for (; tile < tiles; tile += BLOCKS) {
#pragma unroll
      for (int i = 0; i < 2; ++i, slot.advance()) {
        const int own = tile + i * (BLOCKS - 1), later = own + BLOCKS;
        if (own >= tiles) break;
        s.freed[slot.stage].wait(slot.parity ^ 1);
        unpack<0, 2>(pieces[i], s.slots[slot.stage]);
        const uint4 next = own_picks(p, entries, min(later, tiles - 1));  // now that there are registers for it
        unpack<2, 4>(pieces[i], s.slots[slot.stage]);
        s.unpacked[slot.stage].arrive();
        if (later + arrived(i ^ 1) < tiles) load_picked(pieces[i], p, next, half(i));
      }
    }
  }
}

__device__ __forceinline__ void load_query_half(const Params& p, int row, int half, uint4 (&pieces)[8][2]) {
  const bf16* q = queries_of(p, row) + own_head() * kHeadDim + half * kHalfDim + threadIdx.x % 4 * 8;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint4* from = reinterpret_cast<const uint4*>(q + h * 8 * kHeadDim + c * 32);
      pieces[c][h] = own_head() + 8 * h < p.heads - first_head() ? __ldcs(from) : uint4{};
    }
  }
}

template <int BLOCKS>
__device__ __forceinline__ void load_queries(const Params& p, Shared& s, RowCursor row, uint4 (&operands)[4][4]) {
  // Adding this zero keeps the compiler from holding the addresses below in registers from row to row.
  const unsigned lane = threadIdx.x % 32 + row.zero(), held = BLOCKS == 1 ? 1 : blockIdx.y;
  const auto stored = [&](int c, int h) {
    return s.queries[lane / 8] + swizzled(own_head() / 16 * 16 + lane % 8, 16 * c) + h * 8 * 128;
  };
  uint4 pieces[8][2];
  float squares[2][4] = {};
  const auto load = [&](int half, float (&sums)[4]) {
    load_query_half(p, row.index(), half, pieces);
#pragma unroll
    for (int c = 0; c < 8 && QUERY_NORM; ++c) add_squares(sums, pieces[c][0], pieces[c][1]);
  };
  if (BLOCKS == 1 || QUERY_NORM) load(1 - held, squares[0]);
  if (BLOCKS == 1) {
    named_barrier_sync(2, 128);
#pragma unroll
    for (int i = 0; i < 16; ++i) stmatrix(stored(i / 2, i % 2), pieces[i / 2][i % 2]);
  }
  load(held, squares[1]);
#pragma unroll
  for (int h = 0; h < 2 && QUERY_NORM; ++h) {
    const uint32_t factors = head_norm_factors((squares[0][2 * h] + squares[1][2 * h]) / kHeadDim, p.q_eps);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      pieces[c][h] = mul_bf16x8(pieces[c][h], factors);
      if (BLOCKS == 1) stmatrix(stored(c, h), mul_bf16x8(ldmatrix(stored(c, h)), factors));
    }
  }
  if (BLOCKS == 1) named_barrier_sync(2, 128);
  row.await_entries(s);
  const float4* angles = row.entries(s).angles + lane % 4 * 2;
  if (held == 1) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rotate(pieces[6 + i / 2][i % 2], angles + i / 2 * 8, 1.0f);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) operands[i / 4][i % 4] = query_operand(pieces[i % 4 * 2], pieces[i % 4 * 2 + 1], i / 4);
}

// In a pair, `logits` brings the sums so far.
template <int BLOCKS>
__device__ __forceinline__ void gemm_qk(Shared& s, Slot& slot, const uint4 (&operands)[4][4], float (&logits)[32]) {
  const uint64_t queries = smem_descriptor(s.queries);
#pragma unroll
  for (int half = BLOCKS - 1; half < 2; ++half, slot.advance()) {
    const uint64_t keys = smem_descriptor(s.slots[slot.stage]);
    s.unpacked[slot.stage].wait(slot.parity);
    fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int offset = (i % 4 * kPanelBytes + i / 4 * 32) / 16;
      if (half == 0) wgmma_bf16(logits, queries + offset, keys + offset, i > 0);
      if (half == 1) wgmma_bf16(logits, operands[i % 4][i / 4], keys + offset, true);
    }
    wgmma_commit();
  }
}

__device__ __forceinline__ void send_logits(Shared& s, Stage at, const float (&logits)[32]) {
  s.scores[at.stage].ready.wait(at.parity ^ 1);  // the weights of this stage's last logits, which were thus read
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 four = {logits[4 * i], logits[4 * i + 1], logits[4 * i + 2], logits[4 * i + 3]};
    st_async(&s.inbox[at.stage][i][threadIdx.x % 128], four, s.delivered[at.stage], 1);
  }
}

__device__ __forceinline__ void receive_logits(Shared& s, Stage at, float (&logits)[32]) {
  if (blockIdx.y == 1) {
    if (threadIdx.x % 128 == 0) s.delivered[at.stage].arrive_expect_tx(sizeof(s.inbox[0]));
    s.delivered[at.stage].wait(at.parity);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 four = blockIdx.y == 1 ? s.inbox[at.stage][i][threadIdx.x % 128] : float4{};
    logits[4 * i] = four.x, logits[4 * i + 1] = four.y, logits[4 * i + 2] = four.z, logits[4 * i + 3] = four.w;
  }
}

// One tile of the online softmax for a thread's two heads. Turns logits into weights.
__device__ __forceinline__ void online_softmax(float (&logits)[32], float (&row_max)[2], float (&row_sum)[2], int seen,
                                               Scores& scores) {
  const int quad_lane = threadIdx.x % 4;
  if (seen < kTile) {
#pragma unroll
    for (int i = 0; i < 32; ++i) logits[i] = i / 4 * 8 + i % 2 < seen - 2 * quad_lane ? logits[i] : -INFINITY;
  }
  float rescale[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float best = -INFINITY;
#pragma unroll
    for (int j = 0; j < 8; ++j) best = fmaxf(best, fmaxf(logits[4 * j + 2 * h], logits[4 * j + 2 * h + 1]));
    best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
    best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
    rescale[h] = raise_max(row_max[h], best);
    if (quad_lane == 0) scores.rescales[own_head() + 8 * h] = rescale[h];
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) logits[i] = softmax_weight(logits[i], row_max[i / 2 % 2]);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto two = [&](int j) { return logits[4 * j + 2 * h] + logits[4 * j + 2 * h + 1]; };
    const auto eight = [&](int j) { return (two(j) + two(j + 1)) + (two(j + 2) + two(j + 3)); };
    row_sum[h] = fmaf(row_sum[h], rescale[h], eight(0) + eight(4));
  }
}

__device__ __forceinline__ void store_weights(uint8_t* panel, const float (&weights)[32]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const float* w = weights + 8 * step;
    stmatrix(panel + swizzled(own_head() / 16 * 16 + lane % 16, 32 * step + lane / 16 * 16),
                   {pack_bf16(w[0], w[1]), pack_bf16(w[2], w[3]), pack_bf16(w[4], w[5]), pack_bf16(w[6], w[7])});
  }
}

__device__ __forceinline__ void store_softmax(Scores& scores, const float (&row_max)[2], float (&row_sum)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    row_sum[h] += __shfl_xor_sync(ALL_LANES, row_sum[h], 1);
    row_sum[h] += __shfl_xor_sync(ALL_LANES, row_sum[h], 2);
    if (threadIdx.x % 4 == 0) scores.softmax[own_head() + 8 * h] = {row_max[h], row_sum[h]};
  }
}

template <int BLOCKS>
__device__ __forceinline__ void score_rows(const Params& p, Shared& s) {
  Slot slot;
  Stage at;
  uint4 operands[4][4];
  float row_max[2], row_sum[2];
  for (RowCursor row; row.index() < p.rows; row = row.next(row.entries(s).continues())) {
    if (row.segment) {
      row.await_entries(s);
    } else {
      load_queries<BLOCKS>(p, s, row, operands);
      for (int h = 0; h < 2; ++h) row_max[h] = kNoMax, row_sum[h] = 0;
    }
    const int tiles = row.entries(s).count_tiles(p);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, at.advance()) {
      Scores& scores = s.scores[at.stage];
      float logits[32];
      if (BLOCKS == 2) receive_logits(s, at, logits);
      gemm_qk<BLOCKS>(s, slot, operands, logits);
      const int seen = row.entries(s).seen(tile);
      const bool begins = BLOCKS == 2 && blockIdx.y == 0;
      if (!begins) scores.consumed.wait(at.parity ^ 1);
      wgmma_wait(logits);
      if (begins) {
        send_logits(s, at, logits);
        continue;
      }
      online_softmax(logits, row_max, row_sum, seen, scores);
      store_weights(s.weights[at.stage], logits);
      if (tile + 1 >= tiles && !row.entries(s).continues()) store_softmax(scores, row_max, row_sum);
      scores.ready.arrive();
    }
  }
  // The second block of a pair must outlive the first one's use of its memory.
  for (int i = 0; i < 2 && BLOCKS == 2 && blockIdx.y == 1; ++i, at.advance()) {
    s.scores[at.stage].consumed.wait(at.parity ^ 1);
  }
}

// Takes a thread's eight features of piece c of a half, for its head h.
template <typename Out>
struct RowWriter {
  bf16* own;
  int heads;

  __device__ __forceinline__ RowWriter(Out out, RowCursor row, int half, int heads)
      : own(out + (int64_t(row.index()) * heads + first_head() + own_head()) * kHeadDim + half * kHalfDim +
            threadIdx.x % 4 * 8),
        heads(heads - first_head()) {}
  __device__ __forceinline__ void put(int h, int c, uint4 features) {
    if (own_head() + 8 * h < heads) *reinterpret_cast<uint4*>(own + h * 8 * kHeadDim + c * 32) = features;
  }
};

// This one needs exactly 64 heads.
template <>
struct RowWriter<NextInput> {
  const NextInput& out;
  int row, first_chunk;
  ChunkShare<4> shares[2];

  // The zero keeps the compiler from holding addresses in registers from row to row.
  __device__ __forceinline__ RowWriter(const NextInput& out, RowCursor row, int half, int)
      : out(out), row(row.index()), first_chunk(((own_head() + row.zero()) * kHeadDim + half * kHalfDim) / CHUNK) {}
  __device__ __forceinline__ void put(int h, int c, uint4 features) {
    shares[h].set(c % 4, features);
    if (c % 4 == 3) out.store(first_chunk + h * 8 * kHeadDim / CHUNK + c / 4, row, shares[h]);
  }
};

template <typename Out>
__device__ __forceinline__ void store_result(const Params& p, const Out& out, Shared& s, RowCursor row, int half,
                                             const float (&sums)[128], const float2 (&softmax)[2]) {
  float factor[2];
  for (int h = 0; h < 2; ++h) factor[h] = output_scale(softmax[h].x, softmax[h].y, s.sink[own_head() + 8 * h]);
  const float4* angles = row.entries(s).angles + threadIdx.x % 4 * 2;
  RowWriter<Out> writer(out, row, half, p.heads);
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    uint4 piece[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float f = factor[h], *v = sums + 4 * c + 2 * h;
      piece[h] = {pack_bf16(v[0] * f, v[1] * f), pack_bf16(v[32] * f, v[33] * f), pack_bf16(v[64] * f, v[65] * f),
                  pack_bf16(v[96] * f, v[97] * f)};
    }
    if (c >= 6 && half == 1) {
      for (uint4& features : piece) rotate(features, angles + 8 * (c - 6), -1.0f);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) writer.put(h, c, piece[h]);
  }
}

__device__ __forceinline__ void locate_row(const Params& p, Shared& s, RowCursor row) {
  if (row.index() >= p.rows) return;
  Indices<128> indices;
  indices.load(p, row.index(), row.segment);
  row.entries(s).locate(p, row.index(), indices);
  row.located(s).arrive();
  if (row.segment) return;
  const int thread = threadIdx.x % 128, later = row.index() + gridDim.x, heads = min(p.heads - first_head(), kHeads);
  if (row.turn > 0 && thread == 0) tma_prefetch_l2(queries_of(p, row.index()), heads * kHeadDim * sizeof(*p.q));
  if (p.picks && later < p.rows && 8 * thread < p.top_k) prefetch_sector(p.picks + later * p.picks_stride + 8 * thread);
}

__device__ __forceinline__ void gemm_pv(const uint8_t* panel, const HalfTile& tile, float (&sums)[128]) {
  const uint64_t weights = smem_descriptor(panel), values = smem_descriptor_transposed(tile, kPanelBytes);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int step = i / 2, first = i % 2 * 2;
    wgmma_bf16_transposed(sums + 32 * first, weights + 2 * step, values + (first * kPanelBytes + step * 16 * 128) / 16);
  }
  wgmma_commit();
}

// Waits for a tile's weights. In a pair, the second block passes them on to the first.
template <int BLOCKS>
__device__ __forceinline__ void await_weights(Shared& s, Stage at) {
  constexpr int kScoresBytes = offsetof(Scores, ready);
  Scores& scores = s.scores[at.stage];
  const bool leads = BLOCKS == 2 && threadIdx.x % 128 == 0;
  if (leads && blockIdx.y == 0) scores.ready.arrive_expect_tx(kPanelBytes + kScoresBytes);
  scores.ready.wait(at.parity);
  fence_async_proxy();  // the QK warps have less time to spare
  if (leads && blockIdx.y == 1) {
    tma_copy_to_peer(s.weights[at.stage], kPanelBytes, scores.ready, 0);
    tma_copy_to_peer(&scores, kScoresBytes, scores.ready, 0);
  }
  if (BLOCKS == 2) __syncwarp();
}

// Waits for a segment's entries, and has the next one located. Returns whether that is of the same row.
template <int BLOCKS>
__device__ __forceinline__ bool begin_segment(const Params& p, Shared& s, RowCursor row, int half) {
  if (kSegments) row.await_entries(s);
  const bool continues = row.entries(s).continues();
  if (BLOCKS == 1 ? half == 1 : continues) locate_row(p, s, row.next(continues));
  if (!kSegments) row.await_entries(s);
  return continues;
}

template <int BLOCKS, typename Out>
__device__ __forceinline__ void sum_rows(const Params& p, const Out& out, Shared& s, int half) {
  int slot = BLOCKS == 1 ? half : 0;
  Stage at;
  if (BLOCKS == 2 && half != blockIdx.y) return locate_row(p, s, {});  // these sums are the other block's
  if (BLOCKS == 1 && half == 0) locate_row(p, s, {});
  for (RowCursor row; row.index() < p.rows; row = row.next(false)) {
    bool continues = begin_segment<BLOCKS>(p, s, row, half);  // there is time while the QK warps load the queries
    float sums[128] = {};
    float2 softmax[2];
    for (;; row = row.next(true), continues = begin_segment<BLOCKS>(p, s, row, half)) {
      const int tiles = row.entries(s).count_tiles(p);
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, at.advance(), slot = (slot + 2 / BLOCKS) % kSlots) {
        Scores& scores = s.scores[at.stage];
        await_weights<BLOCKS>(s, at);
        const float rescale[2] = {scores.rescales[own_head()], scores.rescales[own_head() + 8]};
        if ((tile > 0 || row.segment) && __any_sync(ALL_LANES, rescale[0] < 1 || rescale[1] < 1)) {
#pragma unroll
          for (int i = 0; i < 128; ++i) sums[i] *= rescale[i / 2 % 2];
        }
        gemm_pv(s.weights[at.stage], s.slots[slot], sums);
        if (tile + 1 >= tiles && !continues) {
          softmax[0] = scores.softmax[own_head()], softmax[1] = scores.softmax[own_head() + 8];
        }
        wgmma_wait(sums);
        s.freed[slot].arrive();
        BLOCKS == 1 ? scores.consumed.arrive() : scores.consumed.arrive_remote(1);
      }
      if (!continues) break;
    }
    store_result(p, out, s, row, half, sums, softmax);
  }
}

// The grid is [rows or fewer, BLOCKS, shares of 64 heads].
// `out` is where the bfloat16 result goes, or the `NextInput` into which it is quantised.
template <int BLOCKS, typename Out>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Params p, const __grid_constant__ Out out) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (Scores& scores : s.scores) {
      scores.ready.init(BLOCKS == 2 && blockIdx.y == 0 ? 1 : 128), scores.consumed.init(256);
    }
    for (int i = 0; i < kSlots; ++i) s.unpacked[i].init(128), s.freed[i].init(128);
    for (Mbarrier& located : s.located) located.init(128);
    for (Mbarrier& delivered : s.delivered) delivered.init(1);
  }
  pdl_launch_dependents();
  if (threadIdx.x < kHeads) s.sink[threadIdx.x] = p.sink[min(first_head() + threadIdx.x, p.heads - 1)];
  BLOCKS == 1 ? __syncthreads() : cluster_sync();
  pdl_wait();
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (group < 2) {
    setmaxnreg_inc<160>();
    sum_rows<BLOCKS>(p, out, s, group);
  } else if (group == 2) {
    score_rows<BLOCKS>(p, s);
  } else {
    setmaxnreg_dec<64>();
    kMixed ? unpack_mixed_rows<BLOCKS>(p, s) : unpack_rows<BLOCKS>(p, s);
  }
}

}  // namespace stream
