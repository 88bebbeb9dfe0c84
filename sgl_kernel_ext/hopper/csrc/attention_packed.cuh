// What the kernels share that keep records packed in shared memory, and unpack them straight into an MMA's A operand.
//
// A warpgroup scores a tile, with the entries along M and the heads along N. Lane 4g + t of warp w gets the entries
// 8g + 2w and 8g + 2w + 1 for the heads 2t and 2t + 1 of each group of 8, so a warp holds one quarter of the row sum.
#pragma once
#include <type_traits>

#include "attention_entries.cuh"

namespace packed {

constexpr int kGroup = 8;               // heads
constexpr int kPanels = kHeadDim / 64;  // of the queries

// A swizzled B operand with 64 values along K: features of the queries, or a tile's weights.
template <int HEADS>
using Panel = uint8_t[HEADS * 128];

// The A operands of the four MMAs along a panel.
struct Operands {
  uint4 steps[4];
};

__device__ __forceinline__ unsigned own_warp() { return threadIdx.x % 128 / 32; }
__device__ __forceinline__ unsigned lane_g() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ unsigned lane_t() { return threadIdx.x % 4; }
__device__ __forceinline__ unsigned own_entry() { return 8 * lane_g() + 2 * own_warp(); }
__device__ __forceinline__ unsigned own_head(int group) { return kGroup * group + 2 * lane_t(); }

template <typename Value>
__device__ __forceinline__ Value read(const void* from) {
  return *reinterpret_cast<const Value*>(from);
}

// A format unpacks two runs of four values at a time, into four pairs with a value from each. For QK, the runs are 8
// features apart in one entry; for PV, they are the same features of two entries. A block is 16 features.
struct Q8Records {
  static constexpr int kBytes = kQ8Bytes, kCopyBytes = 16;
  static constexpr int kPitch = 8 * kBytes + 64;  // of eight entries, padded against bank conflicts

  __device__ __forceinline__ static const uint8_t* find(const Params&, const RowEntries& row, int tile, int entry) {
    return row.window_record(tile, entry);
  }

  // Where an entry of a tile lies in shared memory.
  __device__ __forceinline__ static unsigned offset(unsigned entry) { return entry / 8 * kPitch + entry % 8 * kBytes; }

  // The factors of a block in two entries.
  __device__ __forceinline__ static uint32_t factors(const uint8_t* a, const uint8_t* b, unsigned block) {
    return q8_factors(a[kHeadDim + block / 2] + (b[kHeadDim + block / 2] << 16));
  }

  __device__ __forceinline__ static uint4 pairs(uint32_t first, uint32_t second, uint32_t factors) {
    const auto pair = [&](int i) { return mul_bf16x2(e4m3_bits(first, second, i, 4 + i), factors); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  __device__ __forceinline__ static void unpack_key(const uint8_t* record, unsigned block, uint32_t factors,
                                                    uint4 (&to)[2]) {
    const uint4 codes = read<uint4>(record + 16 * block);
    to[0] = pairs(codes.x, codes.z, factors), to[1] = pairs(codes.y, codes.w, factors);
  }

  __device__ __forceinline__ static void unpack_values(const uint8_t* a, const uint8_t* b, unsigned block,
                                                       uint32_t factors, uint4 (&to)[4]) {
    const uint4 first = read<uint4>(a + 16 * block), second = read<uint4>(b + 16 * block);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pairs(word(first, i), word(second, i), factors);
  }
};

struct Q4Records {
  static constexpr int kBytes = kQ4Bytes, kCopyBytes = 16, kPitch = 8 * kBytes + 32;

  __device__ __forceinline__ static const uint8_t* find(const Params& p, const RowEntries& row, int tile, int entry) {
    return row.picked_record(p, tile, entry);
  }

  // This order among eight spares PV any bank conflict.
  __device__ __forceinline__ static unsigned offset(unsigned entry) {
    return entry / 8 * kPitch + (0x57463120 >> 4 * (entry % 8) & 7) * kBytes;
  }

  __device__ __forceinline__ static uint32_t factors(const uint8_t* a, const uint8_t* b, unsigned block) {
    return q4_factors(a[kHeadDim / 2 + block] + (b[kHeadDim / 2 + block] << 16));
  }

  // Two pairs, from two shifts of their codes that put signs and magnitudes as far apart as a bfloat16 has them.
  __device__ __forceinline__ static uint2 two_pairs(uint32_t signs, uint32_t magnitudes, uint32_t factors) {
    uint32_t bits;  // the compiler would take two instructions
    asm("lop3.b32 %0, %1, %2, 0x88008800, 0xE4;" : "=r"(bits) : "r"(signs), "r"(magnitudes));
    return {mul_bf16x2(bits << 4 & kE2M1Bits, factors), mul_bf16x2(bits & kE2M1Bits, factors)};
  }

  // The runs are a half of `first` and the same half of `second`.
  __device__ __forceinline__ static uint4 pairs(uint32_t first, uint32_t second, int half, uint32_t factors) {
    const uint32_t codes = permute(first, second, half ? 0x7632 : 0x5410);
    const uint2 low = two_pairs(codes << 8, codes << 2, factors), high = two_pairs(codes, codes >> 6, factors);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ __forceinline__ static void unpack_key(const uint8_t* record, unsigned block, uint32_t factors,
                                                    uint4 (&to)[2]) {
    const uint2 codes = read<uint2>(record + 8 * block);
    to[0] = pairs(codes.x, codes.y, 0, factors), to[1] = pairs(codes.x, codes.y, 1, factors);
  }

  __device__ __forceinline__ static void unpack_values(const uint8_t* a, const uint8_t* b, unsigned block,
                                                       uint32_t factors, uint4 (&to)[4]) {
    const uint2 first = read<uint2>(a + 8 * block), second = read<uint2>(b + 8 * block);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pairs(i / 2 ? first.y : first.x, i / 2 ? second.y : second.x, i % 2, factors);
  }
};

// Codes are unpacked as Q8's are.
struct MixedRecords {
  static constexpr int kBytes = kMixedBytes, kCopyBytes = 8, kStride = kBytes + 8, kPitch = 8 * kStride + 64;
  static constexpr int kCodedBlocks = kRopeStart / 16;

  __device__ __forceinline__ static const uint8_t* find(const Params& p, const RowEntries& row, int tile, int entry) {
    return row.record(p, tile, entry);
  }

  __device__ __forceinline__ static unsigned offset(unsigned entry) { return entry / 8 * kPitch + entry % 8 * kStride; }

  __device__ __forceinline__ static uint32_t factors(const uint8_t* a, const uint8_t* b, unsigned block) {
    return q8_factors(a[kMixedScales + block / 4] + (b[kMixedScales + block / 4] << 16));
  }

  // Two pairs, from two bfloat16 values of each run.
  __device__ __forceinline__ static uint2 kept_pairs(uint32_t first, uint32_t second) {
    return {mul_bf16x2(permute(first, second, 0x5410), kKeptFactors),
            mul_bf16x2(permute(first, second, 0x7632), kKeptFactors)};
  }

  // Eight pairs, from the eight bfloat16 values at each address.
  __device__ __forceinline__ static void unpack_kept(const uint8_t* a, const uint8_t* b, uint4* to) {
    const uint4 first = read<uint4>(a), second = read<uint4>(b);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 low = kept_pairs(word(first, 2 * i), word(second, 2 * i));
      const uint2 high = kept_pairs(word(first, 2 * i + 1), word(second, 2 * i + 1));
      to[i] = {low.x, low.y, high.x, high.y};
    }
  }

  __device__ __forceinline__ static void unpack_key(const uint8_t* record, unsigned block, uint32_t factors,
                                                    uint4 (&to)[2]) {
    const int kept = 32 * block - kRopeStart;
    if (block < kCodedBlocks) Q8Records::unpack_key(record, block, factors, to);
    else unpack_kept(record + kept, record + kept + 16, to);
  }

  __device__ __forceinline__ static void unpack_values(const uint8_t* a, const uint8_t* b, unsigned block,
                                                       uint32_t factors, uint4 (&to)[4]) {
    if (block < kCodedBlocks) return Q8Records::unpack_values(a, b, block, factors, to);
    const int kept = 32 * block - kRopeStart;
#pragma unroll
    for (int i = 0; i < 2; ++i) unpack_kept(a + kept + 16 * i, b + kept + 16 * i, to + 2 * i);
  }
};

// The format of every tile but a window's in Q8.
using EntryRecords = std::conditional_t<kMixed, MixedRecords, Q4Records>;

// Starts to copy the entries of a tile that this warp scores. Eight lanes share a record.
template <typename Records>
__device__ __forceinline__ void fetch_keys(const Params& p, const RowEntries& entries, int tile, uint8_t* records) {
  constexpr int kCopy = Records::kCopyBytes;
  const unsigned first = threadIdx.x % 32 / 16 * 8 + 2 * own_warp() + threadIdx.x / 8 % 2;
  const unsigned byte = threadIdx.x % 8 * kCopy;
  const uint8_t* sources[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sources[i] = Records::find(p, entries, tile, first % 16 + 16 * i);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint8_t* to = records + Records::offset(first) + 2 * i * Records::kPitch + byte;
#pragma unroll
    for (int done = 0; done < Records::kBytes; done += 8 * kCopy) {
      if (done + byte < Records::kBytes) cp_async<kCopy>(to + done, sources[i] + byte + done);
    }
  }
}

// The thread's two entries along a panel of the queries. Lane t has the panel's block t.
template <typename Records>
__device__ __forceinline__ Operands unpack_keys(const uint8_t* records, unsigned panel) {
  const uint8_t *first = records + Records::offset(own_entry()), *second = records + Records::offset(own_entry() + 1);
  const unsigned block = 4 * panel + lane_t();
  const uint32_t factors = Records::factors(first, second, block);
  uint4 a[2], b[2];
  Records::unpack_key(first, block, __byte_perm(factors, 0, 0x1010), a);
  Records::unpack_key(second, block, __byte_perm(factors, 0, 0x3232), b);
  return {{{a[0].x, b[0].x, a[0].y, b[0].y},
           {a[0].z, b[0].z, a[0].w, b[0].w},
           {a[1].x, b[1].x, a[1].y, b[1].y},
           {a[1].z, b[1].z, a[1].w, b[1].w}}};
}

// Each of a warpgroup's first warps finds the head norm's factors for a group of heads. A barrier must follow.
template <int HEADS>
__device__ __forceinline__ void find_norms(const Params& p, int row, int first_head, uint32_t (&norms)[HEADS]) {
  const unsigned head = own_warp() * kGroup + lane_g();
  if (!QUERY_NORM || own_warp() >= HEADS / kGroup) return;
  const bf16* q = p.q + row * p.q_stride + min(first_head + head, p.heads - 1) * kHeadDim;
  const uint4* own = reinterpret_cast<const uint4*>(q) + lane_t();
  uint4 pieces[16];
#pragma unroll
  for (int c = 0; c < 16; ++c) pieces[c] = __ldca(own + 4 * c);
  float sums[4] = {};
#pragma unroll
  for (int c = 0; c < 8; ++c) add_squares(sums, pieces[c], pieces[8 + c]);
  if (lane_t() == 0) norms[head] = head_norm_factors((sums[0] + sums[2]) / kHeadDim, p.q_eps);
}

// The queries on their way to shared memory. WARPS warps take turns with a panel of a group, of which lane 4g + t has
// block t of head g. Heads beyond the last repeat it.
template <int HEADS, int WARPS>
struct Queries {
  static constexpr int kParts = HEADS / kGroup * kPanels, kTurns = (kParts + WARPS - 1) / WARPS;
  uint4 blocks[kTurns][2];

  __device__ __forceinline__ static unsigned part(int turn) { return turn * WARPS + threadIdx.x / 32; }

  __device__ __forceinline__ void load(const Params& p, int row, int first_head) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (part(turn) >= kParts) break;
      const unsigned head = min(first_head + part(turn) / kPanels * kGroup + lane_g(), p.heads - 1);
      const bf16* own = p.q + row * p.q_stride + (head * kHeadDim + part(turn) % kPanels * 64 + lane_t() * 16);
      for (int i = 0; i < 2; ++i) blocks[turn][i] = __ldca(reinterpret_cast<const uint4*>(own) + i);
    }
  }

  // Normalises and rotates them, and pairs their features as `unpack_key` does.
  __device__ __forceinline__ void store(Panel<HEADS>* panels, const RowEntries& entries, const uint32_t* norms) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (part(turn) >= kParts) break;
      uint4 &low = blocks[turn][0], &high = blocks[turn][1];
      if (QUERY_NORM) {
        const uint32_t factors = norms[part(turn) / kPanels * kGroup + lane_g()];
        low = mul_bf16x8(low, factors), high = mul_bf16x8(high, factors);
      }
      if (part(turn) % kPanels == kPanels - 1) {
        rotate(low, entries.angles + 4 * lane_t(), 1.0f);
        rotate(high, entries.angles + 4 * lane_t() + 2, 1.0f);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](int i) {
          return permute(word(low, 2 * half + i / 2), word(high, 2 * half + i / 2), i % 2 ? 0x7632 : 0x5410);
        };
        const int offset = swizzled(part(turn) / kPanels * kGroup + lane % 8, 64 * half + lane / 8 * 16);
        stmatrix(panels[part(turn) % kPanels] + offset, {pair(0), pair(1), pair(2), pair(3)});
      }
    }
  }
};

// Combines each group's two values over the warp's entries, as a balanced tree. Lane 4g + t gets group g % GROUPS.
template <int GROUPS, typename Combine>
__device__ __forceinline__ float2 reduce_entries(float2 (&values)[GROUPS], Combine combine) {
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    const int bit = 4 << level, left = GROUPS >> level;
#pragma unroll
    for (int i = 0; i < (left > 1 ? left / 2 : 1); ++i) {
      const float2 even = values[2 * i], odd = values[left > 1 ? 2 * i + 1 : 0];
      const float2 kept = threadIdx.x & bit ? odd : even, sent = threadIdx.x & bit ? even : odd;
      values[i] = {combine(kept.x, __shfl_xor_sync(ALL_LANES, sent.x, bit)),
                   combine(kept.y, __shfl_xor_sync(ALL_LANES, sent.y, bit))};
    }
  }
  return values[0];
}

// A thread's part of a tile's logits, in the order of an MMA's result.
template <int HEADS>
struct Logits {
  static constexpr int kGroups = HEADS / kGroup;
  float values[4 * kGroups] = {};

  __device__ __forceinline__ void mask(int seen) {
    if (seen == kTile) return;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) values[i] = int(own_entry()) + i / 2 % 2 < seen ? values[i] : -INFINITY;
  }

  __device__ __forceinline__ float2 own_max(int group) const {
    const float* own = values + 4 * group;
    return {fmaxf(own[0], own[2]), fmaxf(own[1], own[3])};
  }

  __device__ __forceinline__ float2 warp_max() const {
    float2 maxima[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) maxima[group] = own_max(group);
    return reduce_entries(maxima, [](float a, float b) { return fmaxf(a, b); });
  }

  // Stores the softmax weights under each group's `row_max(group)`, and returns the warp's sum of them.
  template <typename RowMax>
  __device__ __forceinline__ float2 store_weights(Panel<HEADS>& weights, RowMax row_max) const {
    float2 sums[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 both = row_max(group);
      float w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = softmax_weight(values[4 * group + i], i % 2 ? both.y : both.x);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint8_t* to = weights + group * kGroup * 128 + swizzled(own_head(0) + h, 2 * own_entry());
        *reinterpret_cast<uint32_t*>(to) = pack_bf16(w[h], w[h + 2]);
      }
      sums[group] = {w[0] + w[2], w[1] + w[3]};
    }
    return reduce_entries(sums, [](float a, float b) { return a + b; });
  }
};

// Multiplies each head's part of an MMA's result by its factor.
template <int N, typename Factors>
__device__ __forceinline__ void scale_heads(float (&acc)[N], Factors factors) {
#pragma unroll
  for (int group = 0; group < N / 4; ++group) {
    const float2 both = factors(group);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[4 * group + i] *= i % 2 ? both.y : both.x;
  }
}

// d [64, 32] += a [64, 16] in registers, times the transpose of b [32, 16].
__device__ __forceinline__ void wgmma_heads(float (&d)[16], uint4 a, uint64_t b) {
  int add = 1, unused = 0;  // keeps the accumulators' operand numbers
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" WGMMA_NAMES_16
               "}, {%19, %20, %21, %22}, %1, p, 1, 1, 0;\n}"
               : "+r"(unused), "+l"(b), "+r"(add), WGMMA_VALUES_16(d, 0)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}

// A group's B operands for two mma.sync along a panel.
__device__ __forceinline__ uint4 load_heads(const uint8_t* panel, int group, int half) {
  return ldmatrix(panel + group * kGroup * 128 + swizzled(threadIdx.x % 8, 64 * half + threadIdx.x % 32 / 8 * 16));
}

template <int N>
__device__ __forceinline__ void mma_heads(float (&d)[N], int group, uint4 a, uint4 b, int step) {
  mma_bf16(reinterpret_cast<float (&)[4]>(d[4 * group]), a, word(b, 2 * step), word(b, 2 * step + 1));
}

// With few heads the MMAs are too short to be worth wgmma's fences.
__device__ constexpr bool uses_wgmma(int heads) { return heads > 16; }

// Adds unpack(panel) times that panel to `acc`, for the panels from `first` to `end`, and calls `before(panel)` ahead
// of each.
template <int HEADS, typename Unpack, typename Before>
__device__ __forceinline__ void gemm(float (&acc)[HEADS / 2], const Panel<HEADS>* panels, int first, int end,
                                     Unpack unpack, Before before) {
  if constexpr (!uses_wgmma(HEADS)) {
#pragma unroll 4
    for (int panel = first; panel < end; ++panel) {
      const Operands a = unpack(panel);
      before(panel);
#pragma unroll
      for (int i = 0; i < 2 * HEADS / kGroup; ++i) {
        const int half = i / (HEADS / kGroup), group = i % (HEADS / kGroup);
        const uint4 b = load_heads(panels[panel], group, half);
        for (int step = 0; step < 2; ++step) mma_heads(acc, group, a.steps[2 * half + step], b, step);
      }
    }
  } else if (first < end) {
    Operands next = unpack(first);
#pragma unroll 1
    for (int panel = first; panel < end; ++panel) {
      const Operands a = next;
      const uint64_t b = smem_descriptor(panels[panel]);
      before(panel);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma_heads(acc, a.steps[step], b + 2 * step);
      wgmma_commit();
      if (panel + 1 < end) next = unpack(panel + 1);
      wgmma_wait(acc);
#pragma unroll
      for (const uint4& step : a.steps) asm volatile("" ::"r"(step.x), "r"(step.y), "r"(step.z), "r"(step.w));
    }
  }
}

template <typename Records, int HEADS>
__device__ __forceinline__ void gemm_qk(Logits<HEADS>& logits, const Panel<HEADS>* queries, const uint8_t* records) {
  const auto unpack = [&](int panel) { return unpack_keys<Records>(records, panel); };
  gemm<HEADS>(logits.values, queries, 0, kPanels, unpack, [](int) {});
}

}  // namespace packed
