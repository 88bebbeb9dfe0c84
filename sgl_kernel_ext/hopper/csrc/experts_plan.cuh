// Sorts routes (a route is row * top_k + rank) into tiles of at most TILE_ROUTES routes that share an expert.
//
// Each route gets a slot for its input. A tile's slots are consecutive, from a multiple of 8, so TMA loads them whole.
#pragma once
#include <cstdint>

#include "warp.cuh"

constexpr bool WIDE = TILE_ROUTES > 64;  // such tiles are bound by arithmetic, and narrow ones by memory
constexpr int GRANULE = WIDE ? 16 : 8;   // a GEMM's width is a multiple of this many routes

constexpr int MAX_SHORT_ROUTES = 32;
constexpr int NO_SLOT = -1;  // of a route whose expert is elsewhere
constexpr int NOWHERE = -1;  // as in reference/expert_cache.py

struct alignas(16) Tile {
  int expert;  // its place among the matrices
  int record;  // the host record of an expert that has yet to arrive, in its first tile only. Otherwise NOWHERE
  int first_slot;
  short count;
  bool alone;  // the expert has no other tile

  // Whether the GEMMs fetch the expert. A wide one has no registers to spare, and several would each fetch it again.
  __device__ __forceinline__ bool streams_in() const { return !WIDE && alone && record != NOWHERE; }
};

struct Plan {
  int tile_count;
  int claims[2];  // of items, by the blocks of each GEMM
  Tile tiles[];

  __device__ __forceinline__ void start(int count) { tile_count = count, claims[0] = claims[1] = 0; }
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

struct Routing {
  const int* chosen;  // [routes]
  int routes;
  int top_k;
  int first_expert, experts;  // those that are here
  const int* places;          // of each among the matrices; null if they are in order
  const int* copies;          // [3][most_copies], as in `Moves`: the places that are yet to be filled
  int most_copies;

  // A route's expert, counted from the first that is here.
  __device__ __forceinline__ int expert_of(int route) const { return __ldcg(chosen + route) - first_expert; }
  __device__ __forceinline__ bool is_local(int expert) const { return unsigned(expert) < unsigned(experts); }
  __device__ __forceinline__ int place_of(int expert) const { return places ? __ldcg(places + expert) : expert; }

  __device__ __forceinline__ int record_for(int place) const {
    for (int copy = 0; copy < most_copies && copies[copy] != NOWHERE; ++copy)
      if (copies[copy] == place) return copies[2 * most_copies + copy];
    return NOWHERE;
  }

  // The block calls visit(route, expert) for the local routes from `begin` up to `end`, with many loads in flight.
  template <typename Visit>
  __device__ __forceinline__ void for_each_route(int begin, int end, Visit visit) const {
    constexpr int BATCH = 8;
    for (int first = begin + threadIdx.x; first < end; first += BATCH * blockDim.x) {
      int ids[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) ids[i] = first + i * blockDim.x < end ? expert_of(first + i * blockDim.x) : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (is_local(ids[i])) visit(first + i * blockDim.x, ids[i]);
    }
  }
};

struct ExpertCount {
  int count;
  int next_place;  // among the expert's routes, for the next one that this block files
  int first_slot;
};

// One warp gives each expert its tiles. They are of even size, since a small one is bound by dequantising.
__device__ __forceinline__ void lay_out_tiles(const Routing& routing, ExpertCount* counts, Plan* plan, bool write) {
  const int experts = routing.experts;
  int tile_count = 0, slot_count = 0;
  for (int expert = threadIdx.x; expert < round_up(experts, 32); expert += 32) {
    const int count = expert < experts ? counts[expert].count + counts[expert].next_place : 0;
    const int tiles = ceil_div(count, TILE_ROUTES), end = tile_count + warp_inclusive_sum(tiles), first = end - tiles;
    tile_count = __shfl_sync(ALL_LANES, end, 31);
    const int slots = round_up(count, 8), end_slot = slot_count + warp_inclusive_sum(slots);
    const int first_slot = end_slot - slots;
    slot_count = __shfl_sync(ALL_LANES, end_slot, 31);
    if (count == 0) continue;
    counts[expert].first_slot = first_slot;
    const int granules = ceil_div(count, GRANULE), place = write ? routing.place_of(expert) : 0;
    const int record = write ? routing.record_for(place) : NOWHERE;
    for (int i = 0, from = 0; write && i < tiles; ++i) {
      const int to = min(granules * (i + 1) / tiles * GRANULE, count);
      plan->tiles[first + i] = {place, i == 0 ? record : NOWHERE, first_slot + from, short(to - from), tiles == 1};
      from = to;
    }
  }
  if (write && threadIdx.x == 0) plan->start(tile_count);
}

// With no more routes than lanes, one warp finds those that share an expert without counting for each expert.
// Returns the slot of this lane's route. Any warp can ask for those alone, by giving no `plan`.
__device__ __forceinline__ int make_short_plan(const Routing& routing, Plan* plan) {
  const int route = threadIdx.x % 32, expert = route < routing.routes ? routing.expert_of(route) : -1;
  const uint32_t earlier = (1u << route) - 1, peers = __match_any_sync(ALL_LANES, expert);
  const int place = __popc(peers & earlier), count = __popc(peers);
  const bool local = routing.is_local(expert), opens = local && place % TILE_ROUTES == 0;
  const int slots = local && place == 0 ? round_up(count, 8) : 0;
  const int slot = __shfl_sync(ALL_LANES, warp_inclusive_sum(slots) - slots, __ffs(peers) - 1) + place;
  const uint32_t openers = __ballot_sync(ALL_LANES, opens);
  if (plan && route == 0) plan->start(__popc(openers));
  if (plan && opens) {
    const int matrix = routing.place_of(expert), record = place == 0 ? routing.record_for(matrix) : NOWHERE;
    const short own = min(count - place, TILE_ROUTES);
    plan->tiles[__popc(openers & earlier)] = {matrix, record, slot, own, count <= TILE_ROUTES};
  }
  return local ? slot : NO_SLOT;
}

// Each of `blocks` blocks counts all routes and files its own share of them, so that none waits for another.
// The order within an expert's share is arbitrary, and no result depends on it.
__device__ __forceinline__ void make_plan(const Routing& routing, int block, int blocks, Plan* plan, int* slots) {
  extern __shared__ ExpertCount counts[];
  const int share = ceil_div(routing.routes, blocks), begin = block * share, end = min(begin + share, routing.routes);
  for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x) counts[expert] = {};
  for (int route = begin + threadIdx.x; route < end; route += blockDim.x) slots[route] = NO_SLOT;
  __syncthreads();
  routing.for_each_route(0, routing.routes, [&](int route, int expert) {
    atomicAdd(route < begin ? &counts[expert].next_place : &counts[expert].count, 1);
  });
  __syncthreads();
  if (threadIdx.x < 32) lay_out_tiles(routing, counts, plan, block == 0);
  __syncthreads();
  routing.for_each_route(begin, end, [&](int route, int expert) {
    slots[route] = counts[expert].first_slot + atomicAdd(&counts[expert].next_place, 1);
  });
}
