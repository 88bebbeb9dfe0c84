// Launchers of the FP8 GEMMs, and the pass that quantises their input. linear.cuh gives the layouts.
#include "linear_narrow.cuh"
#include "linear_wide.cuh"

__device__ __forceinline__ void clear_ready_flags(const Gemm& p) {
  if (blockIdx.x == 0 && blockIdx.y == 0)
    for (int i = threadIdx.x; i < p.ready_count; i += blockDim.x) p.ready[i] = 0;
}

// Eight lanes take a chunk. The grid is (rows, groups). The last rows go first, while they are still in the L2 cache.
__global__ void __launch_bounds__(512, 3) quantize_input(Gemm p, RawInput x) {
  extern __shared__ float scales[];
  const int row = gridDim.x - 1 - blockIdx.x, group = blockIdx.y;
  pdl_launch_dependents();
  pdl_wait();
#pragma unroll 1
  for (int first = 0; first < p.chunks; first += blockDim.x / 8) {
    const int chunk = first + threadIdx.x / 8;
    ChunkShare<> share;
    share.load(x.values + row * x.row_stride + group * x.group_stride, chunk, x.inputs);
    const uint32_t scale = share.scale();
    if (chunk >= p.chunks) break;
    scales[chunk] = widen(scale);
    for (int term = 0; term < p.terms; ++term) {
      const int64_t index = p.input_index(group, chunk * p.terms + term, 0);
      uint8_t* codes = p.codes + index * CHUNK;
      term == 0 ? share.store(codes, row, scale) : share.store(codes, row, scale, true);
      if (threadIdx.x % 8 == 0) p.scales[index + row] = scale;
    }
  }
  clear_ready_flags(p);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const uint32_t sum = sum_scales(p.chunks, [&](int chunk) { return scales[chunk]; });
  if (threadIdx.x == 0) p.scale_sums[group * p.padded_rows + row] = sum;
}

// Completes an input that another kernel has quantised. The grid is (rows / 64, groups), and a lane takes two rows.
// The eight warps stand in for the eight lanes of `sum_scales`, so that their loads are coalesced.
__global__ void __launch_bounds__(256) sum_input_scales(Gemm p) {
  __shared__ float2 by_warp[8][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = blockIdx.x * 64, group = blockIdx.y;
  pdl_launch_dependents();
  pdl_wait();
  const uint32_t* pairs = reinterpret_cast<const uint32_t*>(p.scales + p.input_index(group, 0, top)) + lane;
  float2 sums = {};
  for (int first = warp; first < p.chunks; first += 64) {
    uint32_t scales[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scales[i] = first + 8 * i < p.chunks ? __ldcg(pairs + int64_t(first + 8 * i) * (p.padded_rows / 2)) : 0;
#pragma unroll
    for (const uint32_t pair : scales) sums.x += unpack_bf16(pair).x, sums.y += unpack_bf16(pair).y;
  }
  by_warp[warp][lane] = sums;
  clear_ready_flags(p);
  __syncthreads();
  const float2 part = by_warp[lane / 4][4 * warp + lane % 4];
  const uint32_t totals = join_scale_sums(part.x) | join_scale_sums(part.y) << 16;
  if (lane < 4) reinterpret_cast<uint32_t*>(p.scale_sums + group * p.padded_rows + top)[4 * warp + lane] = totals;
}

static int prepare_input(Gemm p, RawInput x, int groups, int max_threads, cudaStream_t stream) {
  if (!x.values) {
    if (p.padded_rows % 64) return cudaErrorInvalidValue;
    return launch_beside_gemm(sum_input_scales, {dim3((p.rows + 63) / 64, groups), 256}, stream, p);
  }
  const int warps = (p.chunks + 3) / 4, passes = (32 * warps - 1) / max_threads + 1;
  const int threads = (warps + passes - 1) / passes * 32;
  const LaunchConfig config{dim3(p.rows, groups), dim3(threads), p.chunks * sizeof(float)};
  return launch_beside_gemm(quantize_input, config, stream, p, x);
}

struct LinearArgs {
  Optional<Strided<const bf16, 3>> x;          // None if `quantized` holds it already
  Optional<Contiguous<uint8_t, 1>> quantized;  // None if the narrow kernel is to quantise for itself
  Contiguous<const uint8_t, 4> weights;
  Contiguous<const float, 3> weight_scales;
  Contiguous<const float, 2> band_bounds;
  Optional<Contiguous<bf16, 2>> out;
  Optional<Contiguous<uint8_t, 1>> quantized_out;  // which the wide kernel can write instead
  Optional<Contiguous<float, 2>> partials;         // for its stream-K: each warp's sums, and then a flag for each
  int64_t rows;
  int64_t padded_rows;
  int64_t groups;
  int64_t terms;
  int64_t block_rows;  // these three are fields of _Plan in linear.py
  int64_t splits;
  int64_t workers;
};

extern "C" int linear(const LinearArgs& a, cudaStream_t stream) {
  const RawInput raw{a.x.as<const uint16_t>(), a.x.stride[0], a.x.stride[1], int(a.x.size[2])};
  uint16_t* out = a.out.as<uint16_t>();
  Gemm p{a.weights.data, a.weight_scales.as<const float4>(), a.band_bounds.as<const float4>(), a.quantized.data};
  p.rows = a.rows, p.padded_rows = a.padded_rows, p.outputs = a.out.size[1], p.terms = a.terms;
  p.tiles = a.weights.size[0], p.tiles_per_group = p.tiles / a.groups, p.chunks = a.weights.size[1];
  if (a.partials.data) {
    p.partials = a.partials.as<float4>(), p.ready_count = a.partials.size[0];
    p.ready = a.partials.as<int>() + p.ready_count * (a.partials.size[1] - 1);
  }
  if (!p.codes) {
    p.paired = p.terms - 1, p.rows *= p.terms, p.terms = 1;
    const int passes = ((p.chunks + a.splits - 1) / a.splits * p.rows + 31) / 32;
    const auto run = passes == 1 ? narrow::run<8, 1> : passes <= 3 ? narrow::run<8, 3> : narrow::run<8, 6>;
    return run(p, raw, out, a.splits, a.workers, stream);
  }
  const int64_t scales = a.groups * p.steps() * p.padded_rows;
  p.scales = reinterpret_cast<uint16_t*>(p.codes + scales * CHUNK), p.scale_sums = p.scales + scales;
  // A block of 256 threads fits beside two of the narrow kernel's, which can then prefetch weights.
  if (const int status = prepare_input(p, raw, a.groups, a.splits ? 256 : 512, stream)) return status;
  const auto run_wide = [&](const auto& result) {
    return a.block_rows == 256 ? wide::run<256>(p, result, a.workers, stream)
                               : wide::run<128>(p, result, a.workers, stream);
  };
  if (!out) return run_wide(NextInput(a.quantized_out.data, p.tiles, p.padded_rows));
  if (a.splits == 0) {
    CUtensorMap map;
    const int status = wide::make_tensor_map(map, p, out);
    return status ? status : run_wide(map);
  }
  const auto run = a.block_rows == 8    ? narrow::run<8>
                   : a.block_rows == 16 ? narrow::run<16>
                   : a.block_rows == 32 ? narrow::run<32>
                   : a.block_rows == 64 ? narrow::run<64>
                                        : narrow::run<128>;
  return run(p, raw, out, a.splits, a.workers, stream);
}
