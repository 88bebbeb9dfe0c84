// Warpgroup MMA. Of a result [64, N], thread (warp, lane) holds in d[4j..4j+3] the columns
// 8j + 2 * (lane % 4) + {0, 1} of row 16 * warp + lane / 4, then the same columns of the row 8 further down.
#pragma once
#include "pipeline.cuh"

// Where a byte of a tile with 128-byte rows lies. Tiles start at multiples of 1024 bytes.
__device__ __forceinline__ int swizzled(int row, int byte) { return row * 128 + (byte ^ (row % 8 * 16)); }

// Describes a swizzled tile whose rows run along K. Adding 2 moves 32 bytes along the rows.
__device__ __forceinline__ uint64_t smem_descriptor(const void* tile) {
  return (shared_address(tile) & 0x3FFFF) >> 4 | uint64_t(1) << 16 | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are running.
template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Waits for them all, and keeps reads of their result `d` behind the wait.
template <int N>
__device__ __forceinline__ void wgmma_wait(float (&d)[N]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int REGISTERS>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// The accumulators come last among the operands, so that each list of names extends the one before it.
#define WGMMA_NAMES_4 "%3, %4, %5, %6"
#define WGMMA_NAMES_8 WGMMA_NAMES_4 ", %7, %8, %9, %10"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define WGMMA_NAMES_64                                                                              \
  WGMMA_NAMES_32 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
                 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define WGMMA_VALUES_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_VALUES_8(d, i) WGMMA_VALUES_4(d, i), WGMMA_VALUES_4(d, i + 4)
#define WGMMA_VALUES_16(d, i) WGMMA_VALUES_8(d, i), WGMMA_VALUES_8(d, i + 8)
#define WGMMA_VALUES_32(d, i) WGMMA_VALUES_16(d, i), WGMMA_VALUES_16(d, i + 16)
#define WGMMA_VALUES_64(d, i) WGMMA_VALUES_32(d, i), WGMMA_VALUES_32(d, i + 32)

// d [64, N] = a [64, 32] times the transpose of b [N, 32], plus d if `add`. Both are e4m3 in shared memory.
#define DEFINE_WGMMA_E4M3(N, VALUES)                                                                           \
  __device__ __forceinline__ void wgmma_e4m3(float (&d)[VALUES], uint64_t a, uint64_t b, int add) {            \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\nwgmma.mma_async.sync.aligned.m64n" #N               \
                 "k32.f32.e4m3.e4m3 {" WGMMA_NAMES_##VALUES "}, %0, %1, p, 1, 1;\n}"                           \
                 : "+l"(a), "+l"(b), "+r"(add), WGMMA_VALUES_##VALUES(d, 0));                                  \
  }
DEFINE_WGMMA_E4M3(8, 4)
DEFINE_WGMMA_E4M3(16, 8)
DEFINE_WGMMA_E4M3(32, 16)
DEFINE_WGMMA_E4M3(64, 32)
DEFINE_WGMMA_E4M3(128, 64)
