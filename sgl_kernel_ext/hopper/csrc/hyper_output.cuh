// A sublayer's output: one tensor, or the terms that `sum_experts` would add, in its order and with its rounding.
#pragma once
#include "hyper.cuh"

constexpr int MAX_TOP_K = 8;

struct Output {
  const uint4* last;    // [rows][VECTORS]: the output itself, or the shared expert's
  const uint4* routed;  // [rows][top_k][VECTORS], or null
  const int* chosen;    // [rows][top_k]
  int top_k, first_expert, experts;

  template <typename Args>
  static Output of(const Args& a) {
    return {a.output.template as<const uint4>(), a.routed.template as<const uint4>(), a.chosen.data,
            int(a.routed.size[1]), int(a.first_expert), int(a.experts)};
  }

  // The shared expert's vector plus term(rank) for the experts that are here. The others' terms may hold anything.
  template <typename Term>
  __device__ __forceinline__ Vector sum(Vector shared, Term term, const int (&choices)[MAX_TOP_K]) const {
    float sums[8] = {};
#pragma unroll
    for (int rank = 0; rank < MAX_TOP_K; ++rank) {
      if (rank >= top_k || unsigned(choices[rank] - first_expert) >= experts) continue;
      const Vector vector = term(rank);
#pragma unroll
      for (int k = 0; k < 8; ++k) sums[k] += vector[k];
    }
    add_weighted(sums, 1.0f, shared);
    return Vector::nearest(sums);
  }

  template <bool SUMS_EXPERTS>
  __device__ __forceinline__ Vector load(int64_t row, int column) const {
    const Vector own = Vector::load(last + row * VECTORS + column);
    if constexpr (SUMS_EXPERTS) {
      // Every term is loaded, so that none waits for the choices.
      uint4 terms[MAX_TOP_K];
      int choices[MAX_TOP_K];
#pragma unroll
      for (int rank = 0; rank < MAX_TOP_K; ++rank) {
        const int64_t route = row * top_k + min(rank, top_k - 1);
        terms[rank] = __ldcg(routed + route * VECTORS + column);
        choices[rank] = __ldcg(chosen + route);
      }
      return sum(own, [&](int rank) { return Vector::load(&terms[rank]); }, choices);
    }
    return own;
  }
};
