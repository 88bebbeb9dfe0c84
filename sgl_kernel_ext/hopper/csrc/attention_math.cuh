// The arithmetic of attention. Every kernel keeps to it, so a row gets the same bits from any of them:
//
// - A logit is one chain of 32 MMAs. Step 4i + j takes the features 64i + 8n + 2j + {0, 1}, for n from 0 to 7.
// - The online softmax takes the tiles in order, and moves the maximum by `raise_max`.
// - An output is one chain of MMAs over 16 consecutive entries each, rescaled before each tile.
// - The row sum is kept in quarters. Quarter q adds a tile's weights 8i + 2q + {0, 1} as a balanced tree, and takes
//   that in with one FMA. At the end, the quarters are added as a balanced tree.
// - A query's squares are summed by `add_squares`, 32 features at a time, in one chain for each half of the head.
//
// An MMA's result depends neither on the order of its 16 products, nor on which operand is A, nor on whether it is
// mma.sync or wgmma. FMAs are written out, since the compiler might fuse an expression differently in each kernel.
#pragma once
#include "mma.cuh"

// A code's bits, moved into a bfloat16, are its value times 2^-120 (e4m3) or 2^-126 (e2m1). One multiplication cannot
// both undo that and apply the scale, so MMAs get the values divided by this. They are exact up to 2^47.
constexpr float kValueUnit = 0x1p32f;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLogitScale = 0.04419417382415922f * kLog2E * kValueUnit;  // 1 / sqrt(512), in base 2
constexpr float kNoMax = -1e30f;                                           // finite, so that differences are too
// A head's running maximum may lag by so many powers of two, which spares most tiles the rescaling.
constexpr float kMaxSlack = 3;

__device__ __forceinline__ float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ bool must_rise(float row_max, float logit) {
  return __fmul_rn(logit, kLogitScale) > row_max + kMaxSlack;
}

// Lets a running maximum catch up with a tile's best logit if it must. Returns the factor for what was summed so far.
__device__ __forceinline__ float raise_max(float& row_max, float best) {
  const float old = row_max;
  row_max = must_rise(old, best) ? __fmul_rn(best, kLogitScale) : old;
  return exp2_approx(old - row_max);
}

__device__ __forceinline__ float softmax_weight(float logit, float row_max) {
  return exp2_approx(fmaf(logit, kLogitScale, -row_max));
}

// What turns a head's weighted sum of values into its result.
__device__ __forceinline__ float output_scale(float row_max, float row_sum, float sink) {
  return kValueUnit * __frcp_rn(row_sum + exp2_approx(fmaf(sink, kLog2E, -row_max)));
}

__device__ __forceinline__ uint4 mul_bf16x8(uint4 a, uint32_t b) {
  return {mul_bf16x2(a.x, b), mul_bf16x2(a.y, b), mul_bf16x2(a.z, b), mul_bf16x2(a.w, b)};
}

// Adds the rounded squares of four neighbouring lanes' features: those of `a` to sums[0], and those of `b` to sums[2].
__device__ __forceinline__ void add_squares(float (&sums)[4], uint4 a, uint4 b) {
  constexpr uint32_t kOnes = 0x3F803F80;
  const auto square = [](uint32_t pair) { return mul_bf16x2(pair, pair); };
  mma_bf16(sums, {square(a.x), square(b.x), square(a.y), square(b.y)}, kOnes, kOnes);
  mma_bf16(sums, {square(a.z), square(b.z), square(a.w), square(b.w)}, kOnes, kOnes);
}

// What gives a head with this mean of squares unit RMS, twice as bfloat16. The model rounds every step.
__device__ __forceinline__ uint32_t head_norm_factors(float mean, float eps) {
  const auto rounded = [](float x) { return unpack_bf16(pack_bf16(x, x)).y; };
  const float factor = rsqrtf(rounded(rounded(mean) + eps));
  return pack_bf16(factor, factor);
}

// RoPE on a pair of bfloat16, with the reference's roundings: a query's last bit can move a large logit by 0.03.
__device__ __forceinline__ void rotate(uint32_t& pair, float cos, float sin) {
  const float2 x = unpack_bf16(pair);
  pair = pack_bf16(__fmul_rn(x.x, cos) - __fmul_rn(x.y, sin), __fmul_rn(x.x, sin) + __fmul_rn(x.y, cos));
}

// RoPE on 8 features, by the cosines and sines in `angles[0]` and `angles[1]`. `sign` is -1 for the way back.
__device__ __forceinline__ void rotate(uint4& features, const float4* angles, float sign) {
  const float4 low = angles[0], high = angles[1];
  rotate(features.x, low.x, sign * low.y), rotate(features.y, low.z, sign * low.w);
  rotate(features.z, high.x, sign * high.y), rotate(features.w, high.z, sign * high.w);
}
