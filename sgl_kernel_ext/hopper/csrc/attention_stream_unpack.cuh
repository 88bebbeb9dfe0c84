// The streaming kernel's producer warpgroup, which fills the slots. The QK warps publish them to the tensor cores:
// here, that fence would wait for the loads in flight.
#pragma once
#include "attention_stream_shared.cuh"

namespace stream {

// Has TMA copy a row's queries into the next two slots, 32 heads into each. As loads into registers, they would hold up
// every access to shared memory that queues behind them.
__device__ __forceinline__ void fetch_queries(const Params& p, Shared& s, RowCursor row, Slot& slot) {
#pragma unroll
  for (int first = 0; first < kHeads; first += kHeads / 2, slot.advance()) {
    const int bytes = min(block_heads(p) - first, kHeads / 2) * kHeadDim * int(sizeof(bf16));
    Mbarrier& filled = s.filled[slot.stage];
    s.freed[slot.stage].wait(slot.parity ^ 1);
    if (threadIdx.x % 128 == 0 && bytes > 0) {
      filled.arrive_expect_tx(bytes);
      tma_load_evict_first(s.slots[slot.stage], queries_of(p, row.index()) + first * kHeadDim, bytes, filled);
    } else {
      filled.arrive();
    }
    __syncwarp();
  }
}

#if MIXED_RECORDS

template <int HALF>
__device__ __forceinline__ void unpack_half(const Params& p, Shared& s, const RowEntries& row, int tile, Slot& slot) {
  MixedHalf<HALF> half;
  half.load(p, row, tile);
  s.freed[slot.stage].wait(slot.parity ^ 1);
  half.unpack(s.slots[slot.stage]);
  s.filled[slot.stage].arrive();
  slot.advance();
}

// The registers hold only one half tile of these wide records.
template <int BLOCKS>
__device__ __forceinline__ void unpack_rows(const Params& p, Shared& s) {
  Slot slot;
  for (RowCursor row; row.index() < p.rows;) {
    const RowEntries& entries = row.entries(s);
    if (BLOCKS == 1 && row.segment == 0) fetch_queries(p, s, row, slot);
    row.await_entries(s);
    const int tiles = entries.count_tiles(p);
    row = row.next(entries.continues());
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if (BLOCKS == 1 || blockIdx.y == 0) unpack_half<0>(p, s, entries, tile, slot);
      if (BLOCKS == 1 || blockIdx.y == 1) unpack_half<1>(p, s, entries, tile, slot);
    }
  }
}

#else

// Keeps every batch in flight, from row to row. A block of a pair takes only its own half of each tile.
template <int BLOCKS>
struct BatchQueue {
  static constexpr int kHalves = 2 / BLOCKS;

  const Params& p;
  Shared& s;
  RowCursor next_row;
  const RowEntries* entries;  // of the row that is being fetched
  int index = 0, end = 0;     // among its batches. The picked tiles count from 0, and the window's halves up to that
  unsigned oldest = 0;

  __device__ __forceinline__ static int half(unsigned index) { return BLOCKS == 1 ? index % 2 : blockIdx.y; }

  // Refills the oldest batch.
  __device__ __forceinline__ void push() {
    if (index == end && next_row.index() < p.rows) {
      next_row.await_entries(s);
      entries = &next_row.entries(s), ++next_row.turn;
      index = -kHalves * p.window_tiles, end = entries->count_tiles(p) - p.window_tiles;
    }
    if (index < 0) {
      const unsigned own = index++ + kHalves * p.window_tiles;
      s.batches[oldest].fetch_recent(*entries, own / kHalves, half(own));
    } else if (index < end) {
      s.batches[oldest].template fetch_picked<kHalves>(p, *entries, index++, half(0));
    }
    cp_async_commit();
    oldest = (oldest + 1) % kBatches;
  }

  // Unpacks the oldest batch, which has HALVES halves from `first` on, and refills it.
  template <typename Piece, int HALVES>
  __device__ __forceinline__ void pop(int first, Slot& slot) {
    const Batch& batch = s.batches[oldest];
    cp_async_wait<kBatches - 1>();
    __syncwarp();
    Piece pieces[2];
    batch.read(pieces, first, 0);
#pragma unroll 2
    for (unsigned i = 0; i < 2 * HALVES; ++i) {
      const Chunks chunks(pieces);
      if (i + 1 < 2 * HALVES) batch.read(pieces, first + (i + 1) / 2, (i + 1) % 2 * 2);  // not behind the stores
      if (i % 2 == 0) s.freed[slot.stage].wait(slot.parity ^ 1);
      chunks.store(s.slots[slot.stage], i % 2 * 2);
      if (i % 2 == 1) s.filled[slot.stage].arrive(), slot.advance();
    }
    __syncwarp();
    push();
  }
};

template <int BLOCKS>
__device__ __forceinline__ void unpack_rows(const Params& p, Shared& s) {
  constexpr int kHalves = BatchQueue<BLOCKS>::kHalves;
  BatchQueue<BLOCKS> queue{p, s};
  Slot slot;
  for (RowCursor row; row.index() < p.rows; ++row.turn) {
    if (BLOCKS == 1) fetch_queries(p, s, row, slot);
#pragma unroll 1
    for (int i = 0; i < kBatches && row.turn == 0; ++i) queue.push();
    const int tiles = row.entries(s).count_tiles(p);
#pragma unroll 1
    for (int i = 0; i < p.window_tiles * kHalves; ++i) queue.template pop<Q8Piece, 1>(queue.half(i), slot);
#pragma unroll 1
    for (int tile = p.window_tiles; tile < tiles; ++tile) queue.template pop<Q4Piece, kHalves>(queue.half(0), slot);
  }
}

#endif

}  // namespace stream
