// Attention for many rows. Each block takes 64 heads, and streams its rows' tiles through four warpgroups: one unpacks
// them, one runs QK and the softmax, and two run PV, for half of the features each.
//
// With BLOCKS = 2, a cluster has a single row, and each block half of its features. The first begins each logit's sum
// and the second continues it, then sends the weights back. So the order of summation is that of one block.
#pragma once
#include "attention_stream_score.cuh"
#include "attention_stream_sum.cuh"
#include "attention_stream_unpack.cuh"

namespace stream {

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
    for (int i = 0; i < kSlots; ++i) s.filled[i].init(128), s.freed[i].init(128);
    for (int i = 0; i < kRowsInFlight; ++i) s.located[i].init(256 / BLOCKS), s.retired[i].init(256 / BLOCKS);
    for (Mbarrier& delivered : s.delivered) delivered.init(1);
  }
  pdl_launch_dependents();
  if (threadIdx.x < kHeads) s.sink[threadIdx.x] = p.sink[min(first_head() + threadIdx.x, p.heads - 1)];
  BLOCKS == 1 ? __syncthreads() : cluster_sync();
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (group < 2) {
    setmaxnreg_inc<160>();
    sum_rows<BLOCKS>(p, out, s, group);
  } else if (group == 2) {
    pdl_wait();
    score_rows<BLOCKS>(p, s);
  } else {
    setmaxnreg_dec<64>();
    pdl_wait();
    unpack_rows<BLOCKS>(p, s);
  }
}

}  // namespace stream
