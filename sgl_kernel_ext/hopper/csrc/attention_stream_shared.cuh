// What the warpgroups of the streaming kernel share: its shared memory, and their place among the block's rows.
#pragma once
#include "attention_tiles.cuh"

namespace stream {

constexpr int kHeads = 64;
constexpr int kThreads = 512;
constexpr int kSlots = 4;         // for half tiles. In a single block, each row's queries first pass through two
constexpr int kBatches = 2;       // in flight. They hold no more than a row's first tile
constexpr int kRowsInFlight = 3;  // one is summed, the next fetched, and the third located
constexpr int kQueriesBarrier = 1, kGuessBarrier = 2;
constexpr int kTurnBarriers = 3, kSecondTurnBarrier = 5;  // of the first kind, each stage has one
using Slot = PipelineState<kSlots>;
using Stage = PipelineState<2>;

// What the QK warps hand to the PV warps with a tile.
struct alignas(16) Scores {
  float rescales[kHeads];       // for the sums so far, since a maximum may have risen
  float output_scales[kHeads];  // with a row's last tile
  Mbarrier ready, consumed;
};

struct Shared {
  HalfTile slots[kSlots];
  union {
    HalfTile queries;         // one half of them; the other stays in registers, which spares bandwidth here
    float4 inbox[2][8][128];  // in a pair, the first block's logits, thread by thread
  };
  uint8_t weights[2][kPanelBytes];
#if !MIXED_RECORDS
  Batch batches[kBatches];
#endif
  RowEntries entries[kRowsInFlight];
  Scores scores[2];
  float sink[kHeads];
  Mbarrier located[kRowsInFlight], retired[kRowsInFlight], filled[kSlots], freed[kSlots], delivered[2];
};

// Mixed records are loaded into registers, and need L1 cache for the loads in flight.
static_assert(sizeof(Shared) <= (kMixed ? 195 : 227) * 1024);

// The segments of this block's rows.
struct RowCursor {
  unsigned turn = 0, ended = 0, segment = 0;  // the segments and the rows so far, and the segment within the row

  __device__ __forceinline__ int index() const { return blockIdx.x + (kSegments ? ended : turn) * gridDim.x; }
  __device__ __forceinline__ RowCursor next(bool continues) const {
    return {turn + 1, ended + !continues, continues ? segment + 1 : 0};
  }
  __device__ __forceinline__ unsigned zero() const { return turn >> 31; }  // which the compiler cannot know
  __device__ __forceinline__ unsigned stage() const { return turn % kRowsInFlight; }
  __device__ __forceinline__ unsigned parity() const { return turn / kRowsInFlight % 2; }
  __device__ __forceinline__ RowEntries& entries(Shared& s) const { return s.entries[stage()]; }
  __device__ __forceinline__ void await_entries(Shared& s) const { s.located[stage()].wait(parity()); }
};

__device__ __forceinline__ unsigned first_head() { return blockIdx.z * kHeads; }
__device__ __forceinline__ int block_heads(const Params& p) { return min(p.heads - int(first_head()), kHeads); }

// The block's heads of a row's queries.
__device__ __forceinline__ const bf16* queries_of(const Params& p, int row) {
  return p.q + row * p.q_stride + first_head() * kHeadDim;
}

// In an MMA's result, a thread holds this head and the one 8 further on.
__device__ __forceinline__ unsigned own_head() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

// Left to themselves, PV of one tile and QK of the next share the tensor cores, which then idle through the softmax.
// So part of PV waits for its turn, until the QK warps have issued their MMAs.
__device__ __forceinline__ void pass_turn(int barrier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void await_turn(int barrier) { named_barrier_sync(barrier, 256); }

}  // namespace stream
