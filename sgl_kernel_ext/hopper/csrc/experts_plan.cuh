// Sorts routes (a route is row * top_k + rank) into tiles of at most TILE_ROUTES routes that share an expert.
#pragma once
#include <cstdint>

#include "warp.cuh"

constexpr bool WIDE = TILE_ROUTES > 64;  // such tiles are bound by arithmetic, and narrow ones by memory
constexpr int GRANULE = WIDE ? 16 : 8;   // a product's width is a multiple of this many routes

struct alignas(16) Tile {
  int expert;
  int count;
  int alone;  // the expert has no other tile
  alignas(16) int routes[TILE_ROUTES];
};

struct Plan {
  int tile_count;
  Tile tiles[];
};

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct Routing {
  const int* chosen;  // [routes]
  int routes;
  int top_k;
  int first_expert, experts;  // those that are here

  // A route's expert, counted from the first that is here.
  __device__ __forceinline__ int expert_of(int route) const { return __ldcg(chosen + route) - first_expert; }
  __device__ __forceinline__ bool is_local(int expert) const { return unsigned(expert) < unsigned(experts); }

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

struct ExpertTally {
  int count;
  int next_place;  // among the expert's routes, for the next one that this block files
  int first_tile;
  int tile_size;
};

// One warp gives each expert its tiles. They are of even size, which keeps the blocks that share weights in step.
__device__ __forceinline__ void lay_out_tiles(ExpertTally* tallies, int experts, Plan* plan, bool write) {
  int tile_count = 0;
  for (int expert = threadIdx.x; expert < ceil_div(experts, 32) * 32; expert += 32) {
    const int count = expert < experts ? tallies[expert].count + tallies[expert].next_place : 0;
    const int tiles = ceil_div(count, TILE_ROUTES), end = tile_count + warp_inclusive_sum(tiles), first = end - tiles;
    tile_count = __shfl_sync(ALL_LANES, end, 31);
    if (count == 0) continue;
    const int size = tiles == 1 ? TILE_ROUTES : ceil_div(count, tiles * GRANULE) * GRANULE;
    tallies[expert].first_tile = first, tallies[expert].tile_size = size;
    for (int i = 0; write && i < tiles; ++i) {
      Tile& tile = plan->tiles[first + i];
      tile.expert = expert, tile.count = min(size, count - i * size), tile.alone = tiles == 1;
    }
  }
  if (write) plan->tile_count = tile_count;
}

// With no more routes than lanes, one warp finds those that share an expert without counting for each expert.
__device__ __forceinline__ void make_short_plan(const Routing& routing, Plan* plan) {
  const int route = threadIdx.x, expert = route < routing.routes ? routing.expert_of(route) : -1;
  const uint32_t earlier = (1u << route) - 1, fellows = __match_any_sync(ALL_LANES, expert);
  const int place = __popc(fellows & earlier), count = __popc(fellows);
  const bool local = routing.is_local(expert), opens = local && place % TILE_ROUTES == 0;
  const uint32_t openers = __ballot_sync(ALL_LANES, opens);
  if (route == 0) plan->tile_count = __popc(openers);
  if (!local) return;
  // The route's tile is that of the last of its fellows, up to itself, that opens one.
  const int opener = 31 - __clz(openers & fellows & (earlier << 1 | 1));
  Tile& tile = plan->tiles[__popc(openers & ((1u << opener) - 1))];
  tile.routes[place % TILE_ROUTES] = route;
  if (opens) tile.expert = expert, tile.count = min(count - place, TILE_ROUTES), tile.alone = count <= TILE_ROUTES;
}

// Each of `blocks` blocks counts all routes and files its own share of them, so that none waits for another.
// The order within an expert's share is arbitrary, and no result depends on it.
__device__ __forceinline__ void make_plan(const Routing& routing, int block, int blocks, Plan* plan) {
  extern __shared__ ExpertTally tallies[];
  const int share = ceil_div(routing.routes, blocks), begin = block * share, end = min(begin + share, routing.routes);
  for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x) tallies[expert] = {};
  __syncthreads();
  routing.for_each_route(0, routing.routes, [&](int route, int expert) {
    atomicAdd(route < begin ? &tallies[expert].next_place : &tallies[expert].count, 1);
  });
  __syncthreads();
  if (threadIdx.x < 32) lay_out_tiles(tallies, routing.experts, plan, block == 0);
  __syncthreads();
  routing.for_each_route(begin, end, [&](int route, int expert) {
    ExpertTally& tally = tallies[expert];
    const unsigned place = atomicAdd(&tally.next_place, 1);
    plan->tiles[tally.first_tile + place / tally.tile_size].routes[place % tally.tile_size] = route;
  });
}
