// The streaming kernel's QK warpgroup, which turns a row's queries and tiles into softmax weights.
#pragma once
#include "attention_stream_shared.cuh"

namespace stream {

// A thread's part of a half of the queries: 8 features of each piece c, for its heads h, at [2c + h]. Against bank
// conflicts, odd heads have each two neighbouring pieces the other way round until `order`.
struct QueryHalf {
  uint4 pieces[16];

  // Where index i lies among the 16-byte chunks of its two pieces.
  __device__ __forceinline__ static unsigned chunk(int i) { return threadIdx.x % 8 ^ i / 2 % 2 * 4; }

  __device__ __forceinline__ void load(const bf16* const (&heads)[2], int half) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      pieces[i] = reinterpret_cast<const uint4*>(heads[i % 2] + half * kHalfDim + i / 4 * 64)[chunk(i)];
    }
  }

  // Normalises them, and rotates what is the end of a head.
  __device__ __forceinline__ void prepare(Shared& s, RowCursor row, int half, const uint32_t (&norms)[2]) {
#pragma unroll
    for (int i = 0; i < 16 && QUERY_NORM; ++i) pieces[i] = mul_bf16x8(pieces[i], norms[i % 2]);
    if (half == 0) return;
    row.await_entries(s);
#pragma unroll
    for (int i = 12; i < 16; ++i) rotate(pieces[i], row.entries(s).angles + 2 * chunk(i), 1.0f);
  }

  __device__ __forceinline__ void order() {
    const uint32_t selectors = own_head() % 2 ? 0x7654 : 0x3210;
    const auto choose = [&](uint4 a, uint4 b) {
      return uint4{permute(a.x, b.x, selectors), permute(a.y, b.y, selectors), permute(a.z, b.z, selectors),
                   permute(a.w, b.w, selectors)};
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint4 &early = pieces[i / 2 * 4 + i % 2], &late = pieces[i / 2 * 4 + i % 2 + 2];
      const uint4 first = early, second = late;
      early = choose(first, second), late = choose(second, first);
    }
  }

  // Stores them shuffled as a tile is. `zero` keeps the compiler from holding addresses in registers from row to row.
  __device__ __forceinline__ void store(HalfTile& to, unsigned zero) const {
    const unsigned lane = threadIdx.x % 32 + zero;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint8_t* first = to[lane / 8] + swizzled(own_head() / 16 * 16 + lane % 8, (i / 2 ^ lane % 2) * 16);
      stmatrix(first + i % 2 * 8 * 128, pieces[i]);
    }
  }

  // The A operand of the half's MMA i, once they are in order.
  __device__ __forceinline__ uint4 operand(int i) const {
    const uint4* four = pieces + i / 4 * 4;
    return {word(four[0], i % 4), word(four[1], i % 4), word(four[2], i % 4), word(four[3], i % 4)};
  }
};

// The head norm's factors for a thread's two heads.
__device__ __forceinline__ void find_norms(const Params& p, const bf16* const (&heads)[2], uint32_t (&norms)[2]) {
  float sums[2] = {};
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    QueryHalf own;
    own.load(heads, half);
    own.order();
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i += 2) add_squares(squares, own.pieces[i], own.pieces[i + 1]);
    sums[0] += squares[0], sums[1] += squares[2];
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) norms[h] = head_norm_factors(sums[h] / kHeadDim, p.q_eps);
}

// Takes a row's queries out of their slots, or in a pair from global memory. The block's first half of them becomes
// `operands`. Heads beyond the last get arbitrary values, and are never stored.
template <int BLOCKS>
__device__ __forceinline__ void take_queries(const Params& p, Shared& s, RowCursor row, Slot& slot,
                                             uint4 (&operands)[16]) {
  const bf16* heads[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int head = own_head() + 8 * h + row.zero();
    heads[h] = BLOCKS == 1 ? reinterpret_cast<const bf16*>(s.slots[slot.stage]) + head * kHeadDim
                           : queries_of(p, row.index()) + min(head, block_heads(p) - 1) * kHeadDim;
  }
  for (int i = 0; i < 2 && BLOCKS == 1; ++i) s.filled[slot.stage + i].wait(slot.parity);
  uint32_t norms[2] = {};
  if (QUERY_NORM) find_norms(p, heads, norms);
  QueryHalf half;
  if (BLOCKS == 1) {
    half.load(heads, 1);
    half.prepare(s, row, 1, norms);
    named_barrier_sync(kQueriesBarrier, 128);
    half.store(s.queries, row.zero());
  }
  const int held = BLOCKS == 1 ? 0 : blockIdx.y;
  half.load(heads, held);
  for (int i = 0; i < 2 && BLOCKS == 1; ++i, slot.advance()) s.freed[slot.stage].arrive();
  half.prepare(s, row, held, norms);
  half.order();
#pragma unroll
  for (int i = 0; i < 16; ++i) operands[i] = half.operand(i);
  if (BLOCKS == 1) named_barrier_sync(kQueriesBarrier, 128);
}

// In a pair, `logits` brings the sums so far.
template <int BLOCKS>
__device__ __forceinline__ void gemm_qk(Shared& s, Slot& slot, const uint4 (&operands)[16], float (&logits)[32]) {
  const uint64_t queries = smem_descriptor(s.queries);
#pragma unroll
  for (int half = 0; half < 2 / BLOCKS; ++half, slot.advance()) {
    const uint64_t keys = smem_descriptor(s.slots[slot.stage]);
    s.filled[slot.stage].wait(slot.parity);
    fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int offset = (i % 4 * kPanelBytes + i / 4 * 32) / 16, adds = BLOCKS == 2 || half > 0 || i > 0;
      if (half == 0) wgmma_bf16(logits, operands[i], keys + offset, adds);
      else wgmma_bf16(logits, queries + offset, keys + offset, adds);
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
  float best[2], rescale[2] = {1, 1};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto two = [&](int j) { return fmaxf(logits[4 * j + 2 * h], logits[4 * j + 2 * h + 1]); };
    const auto eight = [&](int j) { return fmaxf(fmaxf(two(j), two(j + 1)), fmaxf(two(j + 2), two(j + 3))); };
    best[h] = fmaxf(eight(0), eight(4));
  }
  // The maxima seldom rise, and shuffles queue behind the tensor cores' reads of shared memory.
  if (__any_sync(ALL_LANES, must_rise(row_max[0], best[0]) | must_rise(row_max[1], best[1]))) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      best[h] = fmaxf(best[h], __shfl_xor_sync(ALL_LANES, best[h], 1));
      best[h] = fmaxf(best[h], __shfl_xor_sync(ALL_LANES, best[h], 2));
      rescale[h] = raise_max(row_max[h], best[h]);
    }
  }
  if (quad_lane < 2) scores.rescales[own_head() + 8 * quad_lane] = quad_lane ? rescale[1] : rescale[0];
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

__device__ __forceinline__ void store_output_scales(Shared& s, Scores& scores, const float (&row_max)[2],
                                                    float (&row_sum)[2]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    row_sum[h] += __shfl_xor_sync(ALL_LANES, row_sum[h], 1);
    row_sum[h] += __shfl_xor_sync(ALL_LANES, row_sum[h], 2);
    const float scale = output_scale(row_max[h], row_sum[h], s.sink[own_head() + 8 * h]);
    if (threadIdx.x % 4 == 0) scores.output_scales[own_head() + 8 * h] = scale;
  }
}

template <int BLOCKS>
__device__ __forceinline__ void score_rows(const Params& p, Shared& s) {
  Slot slot;
  Stage at;
  uint4 operands[16];
  float row_max[2], row_sum[2];
  for (RowCursor row, next; row.index() < p.rows; row = next) {
    if (row.segment == 0) {
      take_queries<BLOCKS>(p, s, row, slot, operands);
      for (int h = 0; h < 2; ++h) row_max[h] = kNoMax, row_sum[h] = 0;
    }
    row.await_entries(s);
    next = row.next(row.entries(s).continues());
    const int tiles = row.entries(s).count_tiles(p);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, at.advance()) {
      Scores& scores = s.scores[at.stage];
      float logits[32];
      if (BLOCKS == 2) receive_logits(s, at, logits);
      gemm_qk<BLOCKS>(s, slot, operands, logits);
      const bool begins = BLOCKS == 2 && blockIdx.y == 0;
      if (!begins && tile > 0) pass_turn(kTurnBarriers + (at.stage ^ 1));
      const int seen = row.entries(s).seen(tile);
      // In a single block, the slots that were just scored show that this stage's last weights have been used.
      if (BLOCKS == 2 && !begins) scores.consumed.wait(at.parity ^ 1);
      wgmma_wait(logits);
      if (begins) {
        send_logits(s, at, logits);
        continue;
      }
      online_softmax(logits, row_max, row_sum, seen, scores);
      store_weights(s.weights[at.stage], logits);
      if (tile + 1 >= tiles && next.segment == 0) store_output_scales(s, scores, row_max, row_sum);
      scores.ready.arrive();
    }
  }
  // The second block of a pair must outlive the first one's use of its memory.
  for (int i = 0; i < 2 && BLOCKS == 2 && blockIdx.y == 1; ++i, at.advance()) {
    s.scores[at.stage].consumed.wait(at.parity ^ 1);
  }
}

}  // namespace stream
