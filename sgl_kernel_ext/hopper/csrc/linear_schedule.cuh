// Which cluster of the wide GEMM does what.
//
// A patch is up to ROWS rows of one tile for each block of a cluster. Clusters take patches in turn. Under stream-K
// they stop before the last whole wave, and divide the steps of the remaining patches evenly. A cluster that does not
// reach the end of a patch leaves its sums for the one that does. Anchored sums make that exact.
#pragma once
#include "linear.cuh"

namespace wide {

constexpr int BAND_ROWS = 2048;  // so many rows of the input stay in the L2 cache while every tile passes over them
constexpr int LEAST_STEPS = 3;   // of a share of a patch; handing fewer over would take longer than running them

// Some or all of a patch's steps.
struct Share {
  int row, height, tile;
  int first_step, steps;
  int helpers;  // so many clusters before this one have the patch's earlier steps; negative if this one helps
};

// The grid is (cluster size, clusters).
template <int ROWS>
struct Schedule {
  static constexpr int STEP_COST = 8;

  int steps, across;
  int down, last_height;  // the patches of full height in a column, and the rows of the one below them, if any

  __device__ explicit Schedule(const Gemm& p) : steps(p.steps()), across(p.tiles / gridDim.x) {
    const int rows = (p.rows + 63) / 64 * 64;
    down = rows / ROWS, last_height = rows % ROWS;
  }

  // The low patches come last, where they even out the clusters' work.
  __device__ __forceinline__ Share share(int patch, int first_step, int count, int helpers) const {
    constexpr int BAND = BAND_ROWS / ROWS;
    if (const int column = patch - down * across; column >= 0)
      return {down * ROWS, last_height, int(column * gridDim.x + blockIdx.x), first_step, count, helpers};
    const int top = patch / (BAND * across) * BAND, within = patch - top * across, height = min(BAND, down - top);
    const int tile = within / height * gridDim.x + blockIdx.x;
    return {(top + within % height) * ROWS, ROWS, tile, first_step, count, helpers};
  }

  // A cluster's first step under stream-K, counted from the start of patch `first`.
  __device__ __forceinline__ int start(int cluster, int first) const {
    const int low_cost = STEP_COST * (last_height + 128) / (ROWS + 128);  // the weights cost as much as 128 rows
    const int full = (down * across - first) * steps, low = last_height ? across * steps : 0;
    const int cost = (STEP_COST * full + low_cost * low) * cluster / gridDim.y;
    const int step = cost <= STEP_COST * full ? cost / STEP_COST : full + (cost - STEP_COST * full) / low_cost;
    const int done = step % steps;
    return done < LEAST_STEPS ? step - done : steps - done < LEAST_STEPS ? step - done + steps : step;
  }

  // A cluster helps before it waits for help, and only waits for earlier clusters, which the GPU starts first.
  template <typename Visit>
  __device__ __forceinline__ void for_each_share(bool stream_k, Visit visit) const {
    const int cluster = blockIdx.y, clusters = gridDim.y;
    const int whole = stream_k ? max(down * across / clusters - 1, 0) * clusters : (down + (last_height > 0)) * across;
    for (int patch = cluster; patch < whole; patch += clusters) visit(share(patch, 0, steps, 0));
    if (!stream_k) return;
    const int begin = start(cluster, whole);
    for (int end = start(cluster + 1, whole); end > begin;) {
      const int patch = (end - 1) / steps, opening = patch * steps, first = max(begin, opening);
      int helpers = end < opening + steps ? -1 : 0;
      while (helpers >= 0 && start(cluster - helpers, whole) > opening) ++helpers;
      visit(share(whole + patch, first - opening, end - first, helpers));
      end = first;
    }
  }
};

}  // namespace wide
