// Expert weights, from their layout in memory (see hopper/expert_layout.py) to the tensor cores.
#pragma once
#include "warp.cuh"
#include "wgmma.cuh"

constexpr int STEP = 128;  // inputs of a strip

// 16 outputs from each half of a matrix, for STEP inputs.
struct Strip {
  uint4 codes[2][2][32];  // [half][output % 2][lane]: a block of 32 weights
  uint8_t shifts[32][2];  // [lane][half]: a nibble for each of its two blocks
};

using Factors = float4[8];  // of a strip: those of the four outputs that each quad of lanes shares

struct Matrix {
  Strip* strips;     // [steps][strips]
  Factors* factors;  // [strips]
};

struct Matrices {
  uint8_t* strips;
  float* factors;
  int64_t strips_stride, factors_stride;

  template <typename Strips, typename Scales>
  static Matrices of(const Strips& strips, const Scales& factors) {
    return {strips.data, factors.data, strips.stride[0], factors.stride[0]};
  }

  __device__ __forceinline__ Matrix operator[](int index) const {
    return {reinterpret_cast<Strip*>(strips + index * strips_stride),
            reinterpret_cast<Factors*>(factors + index * factors_stride)};
  }
};

// The e4m3 codes of the eight e2m1 magnitudes times 2^(shift - 5).
__device__ __forceinline__ uint2 magnitude_table(uint32_t shift) {
  return {0x14100800 + shift * 0x08080800, 0x24201C18 + shift * 0x08080808};
}

// Eight weights -> eight e4m3 codes.
__device__ __forceinline__ uint2 dequantize(uint32_t word, uint2 table) {
  const uint32_t first = word & 0x77777777;
  const uint32_t last = __dp2a_lo(first, 0x100u, 0u);  // first >> 16, on a less busy unit
  return {permute(table.x, table.y, first) | (word & 0x80808080),
          permute(table.x, table.y, last) | (word << 4 & 0x80808080)};
}

// A lane's part of half a strip.
struct Blocks {
  uint4 codes[2];
  uint32_t shifts;

  __device__ __forceinline__ Blocks(const Strip& strip, int half, int lane)
      : codes{strip.codes[half][0][lane], strip.codes[half][1][lane]}, shifts(strip.shifts[lane][half]) {}
};

// Turns that into its four A operands, COUNT at a time and in order.
template <int COUNT>
struct Dequantizer {
  uint4 operands[COUNT];
  uint32_t words[2][4];
  uint2 tables[2];

  __device__ __forceinline__ void take(const Blocks& blocks) {
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      const uint4 block = blocks.codes[parity];
      words[parity][0] = block.x, words[parity][1] = block.y, words[parity][2] = block.z, words[parity][3] = block.w;
      tables[parity] = magnitude_table(blocks.shifts >> 4 * parity & 15);
    }
  }

  __device__ __forceinline__ void make_operands(int first) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const uint2 even = dequantize(words[0][first + i], tables[0]);
      const uint2 odd = dequantize(words[1][first + i], tables[1]);
      uint4& a = operands[i] = {even.x, odd.x, even.y, odd.y};
      asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));  // keeps the work ahead of the next wait
    }
  }
};

#define TERM_NAMES_8 "%5, %6, %7, %8"
#define TERM_NAMES_16 TERM_NAMES_8 ", %9, %10, %11, %12"
#define TERM_NAMES_24 TERM_NAMES_16 ", %13, %14, %15, %16"
#define TERM_NAMES_32 TERM_NAMES_24 ", %17, %18, %19, %20"
#define TERM_NAMES_48 TERM_NAMES_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define TERM_NAMES_64 TERM_NAMES_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define TERM_NAMES_80 TERM_NAMES_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define TERM_NAMES_96 TERM_NAMES_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define TERM_NAMES_112 TERM_NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define TERM_NAMES_128 TERM_NAMES_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define TERMS_8 WGMMA_VALUES_4(d, 0)
#define TERMS_16 TERMS_8, WGMMA_VALUES_4(d, 4)
#define TERMS_24 TERMS_16, WGMMA_VALUES_4(d, 8)
#define TERMS_32 TERMS_24, WGMMA_VALUES_4(d, 12)
#define TERMS_48 TERMS_32, WGMMA_VALUES_8(d, 16)
#define TERMS_64 TERMS_48, WGMMA_VALUES_8(d, 24)
#define TERMS_80 TERMS_64, WGMMA_VALUES_8(d, 32)
#define TERMS_96 TERMS_80, WGMMA_VALUES_8(d, 40)
#define TERMS_112 TERMS_96, WGMMA_VALUES_8(d, 48)
#define TERMS_128 TERMS_112, WGMMA_VALUES_8(d, 56)

// d [64, N] = a [64, 32] in registers times the transpose of b [N, 32] in shared memory, plus d if `add`.
#define DEFINE_WGMMA_FROM_REGISTERS(N)                                                                    \
  __device__ __forceinline__ void wgmma_from_registers(float (&d)[N / 2], uint4 a, uint64_t b, int add) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" ADD_NAME_##N ", 0;\n"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" TERM_NAMES_##N "}, "        \
                 "{%0, %1, %2, %3}, %4, p, 1, 1;\n}"                                                      \
                 : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), TERMS_##N : "r"(add));            \
  }
#define ADD_NAME_8 "9"
#define ADD_NAME_16 "13"
#define ADD_NAME_24 "17"
#define ADD_NAME_32 "21"
#define ADD_NAME_48 "29"
#define ADD_NAME_64 "37"
#define ADD_NAME_80 "45"
#define ADD_NAME_96 "53"
#define ADD_NAME_112 "61"
#define ADD_NAME_128 "69"
DEFINE_WGMMA_FROM_REGISTERS(8)
DEFINE_WGMMA_FROM_REGISTERS(16)
DEFINE_WGMMA_FROM_REGISTERS(24)
DEFINE_WGMMA_FROM_REGISTERS(32)
DEFINE_WGMMA_FROM_REGISTERS(48)
DEFINE_WGMMA_FROM_REGISTERS(64)
DEFINE_WGMMA_FROM_REGISTERS(80)
DEFINE_WGMMA_FROM_REGISTERS(96)
DEFINE_WGMMA_FROM_REGISTERS(112)
DEFINE_WGMMA_FROM_REGISTERS(128)
