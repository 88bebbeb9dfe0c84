// Attention for many rows of few heads. So few heads share an entry that passing its values through shared memory
// would take longer than anything else. A tile therefore stays packed there, and is unpacked twice, straight into the
// left operand of each MMA: each warp scores 16 of its entries, and then sums a quarter of its features.
//
// A block takes GROUPS groups of 8 heads of one row, and lane 4g + t gets the heads 2t and 2t + 1 of each group from
// both MMAs. Issuing instructions is the bound, so neither fetching ahead nor wgmma make it faster.
#pragma once
#include "attention_entries.cuh"

namespace narrow {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kGroup = 8;             // heads
constexpr int kOwn = kTile / kWarps;  // entries that a warp fetches and scores

template <int GROUPS>
struct Shared {
  uint8_t records[kTile * kQ8Bytes];
  uint4 queries[GROUPS][kHeadDim / 32][32];  // as the lanes take them, in the order in which features are unpacked
  uint32_t weights[GROUPS][kTile][4];        // pairs of heads
  alignas(16) float by_warp[GROUPS * kGroup][kWarps];
  RowEntries entries;
};

static_assert(sizeof(Shared<2>) <= 56 * 1024, "four blocks must fit on a multiprocessor");

__device__ __forceinline__ unsigned own_warp() { return threadIdx.x / 32; }
__device__ __forceinline__ unsigned lane_g() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ unsigned lane_t() { return threadIdx.x % 4; }

template <typename Value>
__device__ __forceinline__ Value read(const uint8_t* from) {
  return *reinterpret_cast<const Value*>(from);
}

// A format unpacks two runs of four values at a time, into four pairs with a value from each. For scores, the runs are
// neighbours in one entry; for sums, they are the same features of two entries.
struct Q8Records {
  static constexpr int kBytes = kQ8Bytes;

  // One of the warp's entries of a tile.
  __device__ __forceinline__ static const uint8_t* find(const Params&, const RowEntries& entries, int tile,
                                                        int entry) {
    return entries.recent[tile][entry][own_warp()];
  }

  // Where an entry lies among eight in shared memory.
  __device__ __forceinline__ static unsigned offset(unsigned entry) { return entry * kBytes; }

  __device__ __forceinline__ static uint4 pairs(uint32_t first, uint32_t second, uint32_t scales) {
    const auto pair = [&](int i) { return mul_bf16x2(e4m3_bits(first, second, i, 4 + i), scales); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // 32 features of one entry.
  __device__ __forceinline__ static void unpack_piece(const uint8_t* record, int piece, uint4 (&to)[4]) {
    const uint32_t scales = q8_factors(record[kHeadDim + piece] * 0x10001);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint4 codes = read<uint4>(record + 32 * piece + 8 * i);
      to[i] = pairs(codes.x, codes.y, scales), to[i + 1] = pairs(codes.z, codes.w, scales);
    }
  }

  // 16 features of two entries.
  __device__ __forceinline__ static void unpack_blocks(const uint8_t* a, const uint8_t* b, int block, uint4 (&to)[4]) {
    const uint32_t scales = q8_factors(a[kHeadDim + block / 2] + (b[kHeadDim + block / 2] << 16));
    const uint4 first = read<uint4>(a + 16 * block), second = read<uint4>(b + 16 * block);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pairs(word(first, i), word(second, i), scales);
  }
};

struct Q4Records {
  static constexpr int kBytes = kQ4Bytes;

  __device__ __forceinline__ static const uint8_t* find(const Params& p, const RowEntries& entries, int tile,
                                                        int entry) {
    return p.record(entries.picked[tile - p.window_tiles][entry][own_warp()]);
  }

  // This order spares both MMAs any bank conflict.
  __device__ __forceinline__ static unsigned offset(unsigned entry) { return (0x57463120 >> 4 * entry & 7) * kBytes; }

  // The runs are the halves of `codes`. Two shifts put the signs and the magnitudes of two values as far apart as a
  // bfloat16 has them.
  __device__ __forceinline__ static uint4 pairs(uint32_t codes, uint32_t scales) {
    const auto join = [](uint32_t signs, uint32_t magnitudes) {
      uint32_t bits;  // the compiler would take two instructions
      asm("lop3.b32 %0, %1, %2, 0x88008800, 0xE4;" : "=r"(bits) : "r"(signs), "r"(magnitudes));
      return bits;
    };
    const auto pair = [&](uint32_t bits) { return mul_bf16x2(bits & kE2M1Bits, scales); };
    const uint32_t low = join(codes << 8, codes << 2), high = join(codes, codes >> 6);
    return {pair(low << 4), pair(low), pair(high << 4), pair(high)};
  }

  __device__ __forceinline__ static void unpack_piece(const uint8_t* record, int piece, uint4 (&to)[4]) {
    const uint4 codes = read<uint4>(record + 16 * piece);
    const uint32_t scales = q4_factors(widen_bytes(read<uint16_t>(record + kHeadDim / 2 + 2 * piece), 0, 0, 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pairs(word(codes, i), __byte_perm(scales, 0, i < 2 ? 0x1010 : 0x3232));
  }

  __device__ __forceinline__ static void unpack_blocks(const uint8_t* a, const uint8_t* b, int block, uint4 (&to)[4]) {
    const uint32_t scales = q4_factors(a[kHeadDim / 2 + block] + (b[kHeadDim / 2 + block] << 16));
    const uint2 first = read<uint2>(a + 8 * block), second = read<uint2>(b + 8 * block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = pairs(permute(i < 2 ? first.x : first.y, i < 2 ? second.x : second.y, i % 2 ? 0x7632 : 0x5410), scales);
    }
  }
};

// Copies the warp's entries of a tile. Eight lanes share a record.
template <typename Records>
__device__ __forceinline__ void fetch(const Params& p, const RowEntries& entries, int tile, uint8_t* records) {
  const unsigned first = threadIdx.x % 32 / 8, byte = threadIdx.x % 8 * 16;
  const uint8_t* sources[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sources[i] = Records::find(p, entries, tile, first + 4 * i);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned entry = first + 4 * i;
    uint8_t* to = records + (own_warp() * kOwn + i / 2 * 8) * Records::kBytes + Records::offset(entry % 8) + byte;
#pragma unroll
    for (int done = 0; done < Records::kBytes; done += 128) {
      if (done + byte < Records::kBytes) cp_async<16>(to + done, sources[i] + byte + done);
    }
  }
  cp_async_wait_all();
  __syncwarp();
}

// Turns 8 features of a head, if they are among those that rotate.
__device__ __forceinline__ void rotate_from(int feature, uint4& eight, const RowEntries& entries, float sign) {
  if (feature < kRopeStart) return;
  const float4* angles = entries.angles + (feature - kRopeStart) / 4;
  rotate(eight.x, eight.y, angles[0], sign);
  rotate(eight.z, eight.w, angles[1], sign);
}

// A thread's part in its block's row.
template <int GROUPS>
struct Row {
  static constexpr int kHeads = 2 * GROUPS;  // of a thread
  using Heads = float[kHeads];
  using Result = float[GROUPS][4];  // of an MMA, for its rows g and g + 8

  const Params& p;
  Shared<GROUPS>& s;
  Result sums[8] = {};     // sums[i] has the features 2i and 2i + 1 of the block 8 * warp + g of 16 features
  Heads row_max, row_sum = {};  // the totals cover only the entries that this thread scored

  // The thread's head h in the upper and the lower row of a result.
  __device__ __forceinline__ static float& upper(Result& result, int h) { return result[h / 2][h % 2]; }
  __device__ __forceinline__ static float& lower(Result& result, int h) { return result[h / 2][2 + h % 2]; }

  __device__ __forceinline__ static int in_block(int h) { return h / 2 * kGroup + 2 * lane_t() + h % 2; }
  __device__ __forceinline__ static int first_head() { return blockIdx.y * GROUPS * kGroup; }

  // Puts the entries' places and the queries in shared memory. Lane 4g + t brings piece 4 * warp + t of head g of each
  // group, and heads beyond the last repeat it.
  __device__ __forceinline__ void begin() {
    const int first = 32 * (4 * own_warp() + lane_t());
    const bf16* own = p.q + blockIdx.x * p.q_stride + first;
    uint4 pieces[GROUPS][4];
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      const int head = min(first_head() + i / 4 * kGroup + lane_g(), p.heads - 1);
      pieces[i / 4][i % 4] = reinterpret_cast<const uint4*>(own + head * kHeadDim)[i % 4];
    }
    Indices<kThreads> indices;
    indices.load(p, blockIdx.x);
    s.entries.locate(p, blockIdx.x, indices);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      uint4& q = pieces[i / 4][i % 4];
      rotate_from(first + i % 4 * 8, q, s.entries, 1.0f);
      s.queries[i / 4][4 * own_warp() + i % 4][threadIdx.x % 32] = {
          permute(q.x, q.z, 0x5410), permute(q.x, q.z, 0x7632), permute(q.y, q.w, 0x5410), permute(q.y, q.w, 0x7632)};
    }
#pragma unroll
    for (float& value : row_max) value = kNoMax;
  }

  // The logits of the warp's entries g and g + 8.
  template <typename Records>
  __device__ __forceinline__ void score(Result& logits) const {
    const uint8_t* record = s.records + own_warp() * kOwn * Records::kBytes + Records::offset(lane_g());
#pragma unroll 2
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint4 early[4], late[4];
      Records::unpack_piece(record, 4 * quarter + lane_t(), early);
      Records::unpack_piece(record + 8 * Records::kBytes, 4 * quarter + lane_t(), late);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          const uint4 q = s.queries[group][4 * quarter + i][threadIdx.x % 32];
          mma_bf16(logits[group], {early[i].x, late[i].x, early[i].y, late[i].y}, q.x, q.y);
          mma_bf16(logits[group], {early[i].z, late[i].z, early[i].w, late[i].w}, q.z, q.w);
        }
      }
    }
  }

  // Combines each head's values over the whole block.
  template <typename Combine>
  __device__ __forceinline__ void reduce(Heads& values, Combine combine) const {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
#pragma unroll
      for (int apart = 4; apart < 32; apart *= 2) {
        values[h] = combine(values[h], __shfl_xor_sync(ALL_LANES, values[h], apart));
      }
      if (lane_g() == 0) s.by_warp[in_block(h)][own_warp()] = values[h];
    }
    __syncthreads();
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float* parts = s.by_warp[in_block(h)];
      values[h] = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
    }
  }

  __device__ __forceinline__ void store_weights(const Result& logits, Heads& added) const {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      float w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = exp2_approx(logits[group][i] - row_max[2 * group + i % 2]);
      s.weights[group][own_warp() * kOwn + lane_g()][lane_t()] = pack_bf16(w[0], w[1]);
      s.weights[group][own_warp() * kOwn + lane_g() + 8][lane_t()] = pack_bf16(w[2], w[3]);
      added[2 * group] = w[0] + w[2], added[2 * group + 1] = w[1] + w[3];
    }
  }

  // One step of the online softmax. The maxima seldom rise, so the weights are first made as if they did not.
  __device__ __forceinline__ void online_softmax(Result& logits, int seen) {
    const int entry = own_warp() * kOwn + lane_g();
    Heads best, added;
    bool rises = false;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      upper(logits, h) = entry < seen ? upper(logits, h) * kLogitScale : -INFINITY;
      lower(logits, h) = entry + 8 < seen ? lower(logits, h) * kLogitScale : -INFINITY;
      best[h] = fmaxf(upper(logits, h), lower(logits, h));
      rises |= best[h] > row_max[h] + kMaxSlack;
    }
    store_weights(logits, added);
    if (__syncthreads_or(rises)) {
      reduce(best, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const float rescale = raise_max(row_max[h], best[h]);
        row_sum[h] *= rescale;
#pragma unroll
        for (Result& result : sums) upper(result, h) *= rescale, lower(result, h) *= rescale;
      }
      store_weights(logits, added);
      __syncthreads();
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) row_sum[h] += added[h];
  }

  template <typename Records>
  __device__ __forceinline__ void sum() {
    const int block = 8 * own_warp() + lane_g();
    const uint8_t* even = s.records + Records::offset(2 * lane_t());
    const uint8_t* odd = s.records + Records::offset(2 * lane_t() + 1);
#pragma unroll 2
    for (int first = 0; first < kTile; first += 16) {
      const int early_at = first * Records::kBytes, late_at = (first + 8) * Records::kBytes;
      const uint4 weights = ldmatrix_trans(s.weights[threadIdx.x / 16 % GROUPS][first + threadIdx.x % 16]);
      uint4 early[4], late[4];
      Records::unpack_blocks(even + early_at, odd + early_at, block, early);
      Records::unpack_blocks(even + late_at, odd + late_at, block, late);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          const uint32_t low = word(weights, 2 * group), high = word(weights, 2 * group + 1);
          mma_bf16(sums[2 * i][group], {early[i].x, early[i].y, late[i].x, late[i].y}, low, high);
          mma_bf16(sums[2 * i + 1][group], {early[i].z, early[i].w, late[i].z, late[i].w}, low, high);
        }
      }
    }
  }

  template <typename Records>
  __device__ __forceinline__ void attend_tiles(int first, int end) {
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
      __syncthreads();
      fetch<Records>(p, s.entries, tile, s.records);
      Result logits = {};
      score<Records>(logits);
      online_softmax(logits, s.entries.seen(tile));
      sum<Records>();
    }
  }

  __device__ __forceinline__ void finish() {
    const int first = 16 * (8 * own_warp() + lane_g());
    Heads sink;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) sink[h] = p.sink[min(first_head() + in_block(h), p.heads - 1)];
    reduce(row_sum, [](float a, float b) { return a + b; });
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const int head = first_head() + in_block(h);
      const float factor = output_scale(row_max[h], row_sum[h], sink[h]);
      const auto pair = [&](int i) { return pack_bf16(upper(sums[i], h) * factor, lower(sums[i], h) * factor); };
      uint4* out = reinterpret_cast<uint4*>(p.out + (int64_t(blockIdx.x) * p.heads + head) * kHeadDim + first);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 eight = {pair(4 * half), pair(4 * half + 1), pair(4 * half + 2), pair(4 * half + 3)};
        rotate_from(first + 8 * half, eight, s.entries, -1.0f);
        if (head < p.heads) out[half] = eight;
      }
    }
  }
};

// The grid is [rows, shares of GROUPS * kGroup heads].
template <int GROUPS>
__global__ void __launch_bounds__(kThreads, 4) attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Row<GROUPS> row{p, *reinterpret_cast<Shared<GROUPS>*>(memory)};
  pdl_launch_dependents();
  pdl_wait();
  row.begin();
  row.template attend_tiles<Q8Records>(0, p.window_tiles);
  row.template attend_tiles<Q4Records>(p.window_tiles, row.s.entries.count_tiles(p));
  row.finish();
}

}  // namespace narrow
