// The streaming kernel's two PV warpgroups, which each sum and store half of the features. Between tiles, they locate
// and prefetch what the block needs later.
#pragma once
#include "attention_stream_shared.cuh"
#include "linear_input.cuh"

namespace stream {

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
                                             const float (&sums)[128], const float (&factor)[2]) {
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

// With `waits`, the second half's MMAs wait for their turn. With STAGGERED, so do the first half's last four, and they
// go first, since their slot is needed first.
template <bool STAGGERED>
__device__ __forceinline__ void gemm_pv(Shared& s, Stage at, int slot, int half, bool waits, float (&sums)[128]) {
  const uint64_t weights = smem_descriptor(s.weights[at.stage]);
  const uint64_t values = smem_descriptor_transposed(s.slots[slot], kPanelBytes);
  if (waits && half == 1) await_turn(STAGGERED ? kSecondTurnBarrier : kTurnBarriers + at.stage);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int step = i / 2, first = i % 2 * 2;
    if (STAGGERED && i == 4 && waits && half == 0) await_turn(kTurnBarriers + at.stage);
    if (STAGGERED && i == 7 && waits && half == 0) pass_turn(kSecondTurnBarrier);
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

// Mixed records are loaded only as they are unpacked, so they are prefetched so many tiles ahead of the sums.
constexpr int kTilesAhead = 3;

__device__ __forceinline__ void prefetch_later_tile(const Params& p, Shared& s, RowCursor row, RowCursor next, int tile,
                                                    int tiles) {
  const int later = tile + kTilesAhead;
  if (later < tiles) return row.entries(s).prefetch(p, later);
  if (next.index() >= p.rows) return;
  next.await_entries(s);
  if (later - tiles < next.entries(s).count_tiles(p)) next.entries(s).prefetch(p, later - tiles);
}

// A warpgroup prefetches this row's queries, and the picks of the row that is located while this one is summed.
__device__ __forceinline__ void prefetch_row(const Params& p, int row) {
  const int thread = threadIdx.x % 128, later = row + 2 * gridDim.x;
  if (thread == 0) tma_prefetch_l2(queries_of(p, row), block_heads(p) * kHeadDim * sizeof(bf16));
  if (p.picks && later < p.rows && 8 * thread < p.top_k) prefetch_sector(p.picks + later * p.picks_stride + 8 * thread);
  __syncwarp();
}

// Three dependent loads lead to a record, but most of what they read was written long before. So while earlier kernels
// run, THREADS threads follow whatever indices are there, and prefetch the first row's first tiles.
template <int THREADS>
__device__ __forceinline__ void prefetch_first_tiles(const Params& p, Shared& s) {
  Indices<THREADS> indices;
  indices.load(p, blockIdx.x, 0);
  s.entries[0].locate(p, blockIdx.x, indices);
  named_barrier_sync(kGuessBarrier, THREADS);
  const int tiles = min(s.entries[0].count_tiles(p), kMixed ? kTilesAhead : kBatches);
#pragma unroll 1
  for (int tile = threadIdx.x % THREADS / 128; tile < tiles; tile += THREADS / 128) {
    s.entries[0].prefetch(p, tile);
  }
  named_barrier_sync(kGuessBarrier, THREADS);
}

// Locates segments in steps between the tiles, so that each step's loads arrive while a tile is summed.
template <int THREADS>
struct Locator {
  static constexpr int kSteps = 3;  // for a segment

  RowCursor row;
  unsigned step = 0;

  // Goes on until the segment whose cursor has this `turn` has had so many steps.
  __device__ __forceinline__ void advance_to(const Params& p, Shared& s, Indices<THREADS>& indices, unsigned turn,
                                             unsigned steps) {
#pragma unroll 1
    while (row.turn * kSteps + step < turn * kSteps + steps && row.index() < p.rows) {
      if (step == 0) {
        indices.load_picks(p, row.index(), row.segment);
      } else if (step == 1) {
        indices.load_pages(p, indices);
        const float4* angles = p.rope + min(indices.position, p.positions - 1) * (kRopeDim / 4);
        prefetch_sector(angles + threadIdx.x % (kRopeDim / 4));
      } else {
        s.retired[row.stage()].wait(row.parity() ^ 1);
        row.entries(s).locate(p, row.index(), indices);
        s.located[row.stage()].arrive();
        row = row.next(kSegments && __any_sync(ALL_LANES, indices.next_pick >= 0));
      }
      step = step == kSteps - 1 ? 0 : step + 1;
    }
  }
};

template <int BLOCKS, typename Out>
__device__ __forceinline__ void sum_rows(const Params& p, const Out& out, Shared& s, int half) {
  constexpr int kLocators = 256 / BLOCKS, kSteps = Locator<kLocators>::kSteps;
  if (BLOCKS == 2 && half != blockIdx.y) return;  // these sums are the other block's
  if (BLOCKS == 1) prefetch_first_tiles<kLocators>(p, s);
  pdl_wait();
  int slot = BLOCKS == 1 ? half : 0;
  Stage at;
  Locator<kLocators> locator;
  for (RowCursor row, next; row.index() < p.rows; row = next) {
    float sums[128] = {}, output_scales[2];
    if (BLOCKS == 1) slot = (slot + 2) % kSlots;  // past the queries
    for (;; s.retired[row.stage()].arrive(), row = next) {
      Indices<kLocators> indices = {};
      int tiles = kSteps;
#pragma unroll 1
      for (int tile = 0;; ++tile, at.advance(), slot = (slot + 2 / BLOCKS) % kSlots) {
        // The segment after next gets a step after each tile, or more if there are few. At first, this one is due too.
        locator.advance_to(p, s, indices, row.turn + 2, min(tile + max(kSteps - tiles, 0), kSteps));
        if (tile == 0) {
          row.await_entries(s);
          tiles = row.entries(s).count_tiles(p), next = row.next(row.entries(s).continues());
        }
        if (tile == tiles) break;
        Scores& scores = s.scores[at.stage];
        await_weights<BLOCKS>(s, at);
        const float rescale[2] = {scores.rescales[own_head()], scores.rescales[own_head() + 8]};
        if ((tile > 0 || row.segment) && __any_sync(ALL_LANES, rescale[0] < 1 || rescale[1] < 1)) {
#pragma unroll
          for (int i = 0; i < 128; ++i) sums[i] *= rescale[i / 2 % 2];
        }
        gemm_pv<BLOCKS == 1 && !kMixed>(s, at, slot, half, tile + 1 < tiles, sums);
        for (int h = 0; h < 2; ++h) output_scales[h] = scores.output_scales[own_head() + 8 * h];
        wgmma_wait(sums);
        s.freed[slot].arrive();
        if (BLOCKS == 2) {
          scores.consumed.arrive_remote(1);
        } else if (half == 0) {
          if (tile == tiles / 4 && next.segment == 0 && next.index() < p.rows) prefetch_row(p, next.index());
        } else if (kMixed) {
          prefetch_later_tile(p, s, row, next, tile, tiles);
        }
      }
      if (next.segment == 0) break;
    }
    store_result(p, out, s, row, half, sums, output_scales);
    s.retired[row.stage()].arrive();
  }
}

}  // namespace stream
