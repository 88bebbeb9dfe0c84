// bfloat16 MMA instructions of a warp and of a warpgroup, with the packing, loads and stores of operands.
#pragma once
#include <cuda_bf16.h>

#include "wgmma.cuh"

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ __forceinline__ uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t codes;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

// Two pairs of bfloat16, times a power of two, as e4m3. Under such a factor, a bfloat16 product loses nothing.
__device__ __forceinline__ uint32_t bf16_to_e4m3(uint32_t first, uint32_t second, float factor) {
  const uint32_t factors = __byte_perm(__float_as_uint(factor), 0, 0x3232);
  const float2 a = unpack_bf16(mul_bf16x2(first, factors)), b = unpack_bf16(mul_bf16x2(second, factors));
  return pack_e4m3(a.x, a.y, b.x, b.y);
}

// Four 8x8 matrices. Lane l points at row l % 8 of matrix l / 8, and holds pair l % 4 of row l / 4 of each.
__device__ __forceinline__ uint4 ldmatrix(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ __forceinline__ uint4 ldmatrix_trans(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ __forceinline__ void stmatrix(void* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m.x),
               "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// d [16, 8] += a [16, 16] times b [16, 8].
__device__ __forceinline__ void mma_bf16(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// d [64, 64] = a [64, 16] times the transpose of b [64, 16], plus d if `add`.
__device__ __forceinline__ void wgmma_bf16(float (&d)[32], uint64_t a, uint64_t b, int add) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" WGMMA_NAMES_32 "}, %0, %1, p, 1, 1, 0, 0;\n}"
               : "+l"(a), "+l"(b), "+r"(add), WGMMA_VALUES_32(d, 0));
}

// The same with a in registers.
__device__ __forceinline__ void wgmma_bf16(float (&d)[32], uint4 a, uint64_t b, int add) {
  int unused = 0;  // keeps the accumulators' operand numbers
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" WGMMA_NAMES_32
               "}, {%35, %36, %37, %38}, %1, p, 1, 1, 0;\n}"
               : "+r"(unused), "+l"(b), "+r"(add), WGMMA_VALUES_32(d, 0)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}

// Describes swizzled tiles side by side, `stride` bytes apart, whose columns run along K.
__device__ __forceinline__ uint64_t smem_descriptor_transposed(const void* tiles, int stride) {
  return smem_descriptor(tiles) + (uint64_t(stride / 16 - 1) << 16);
}

// d [64, 128] += a [64, 16] times b [16, 128], which takes a transposed descriptor.
__device__ __forceinline__ void wgmma_bf16_transposed(float* d, uint64_t a, uint64_t b) {
  int add = 1;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" WGMMA_NAMES_64 "}, %0, %1, p, 1, 1, 0, 1;\n}"
               : "+l"(a), "+l"(b), "+r"(add), WGMMA_VALUES_64(d, 0));
}
