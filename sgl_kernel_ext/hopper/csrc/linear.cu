// Launchers of the FP8 products, and the pass that quantises their input. linear.cuh gives the layouts.
#include "linear_narrow.cuh"
#include "linear_wide.cuh"

// A block takes 4 chunks of 8 rows. The grid is (chunks / 4, groups, rows / 8).
__global__ void __launch_bounds__(256, 8) quantize_input(Product p, RawInput x) {
  const int chunk = blockIdx.x * 4 + threadIdx.x / 8 % 4, row = blockIdx.z * 8 + threadIdx.x / 32;
  pdl_launch_dependents();
  pdl_wait();
  if (row >= p.rows) return;
  ChunkShare<> share;
  share.load(x.values + row * x.row_stride + blockIdx.y * x.group_stride, chunk, x.inputs);
  const uint32_t scale = share.scale();
  if (chunk >= p.chunks) return;
  for (int term = 0; term < p.terms; ++term) {
    const int64_t index = p.input_index(blockIdx.y, chunk * p.terms + term, 0);
    uint8_t* codes = p.codes + index * CHUNK;
    term == 0 ? share.store(codes, row, scale) : share.store<true>(codes, row, scale);
    if (threadIdx.x % 8 == 0) p.scales[index + row] = scale;
  }
}

static int run_quantize_input(Product p, RawInput x, int groups, cudaStream_t stream) {
  // A multiprocessor that favoured its L1 cache would have no room for the product until this kernel ended.
  const cudaError_t status = cudaFuncSetAttribute(quantize_input, cudaFuncAttributePreferredSharedMemoryCarveout,
                                                  cudaSharedmemCarveoutMaxShared);
  const dim3 grid((p.chunks + 3) / 4, groups, (p.rows + 7) / 8);
  return status ? status : launch(quantize_input, {grid, 256}, stream, p, x);
}

// `scratch` takes the quantised input; without it, the product quantises for itself, and without `x` it holds it
// already. The wide kernel can quantise its result into `next_scratch` instead of writing `out`.
// `block_rows`, `splits` and `workers` are the fields of _Plan in linear.py.
extern "C" int linear(const uint16_t* x, int64_t row_stride, int64_t group_stride, const uint8_t* weights,
                      const float4* weight_scales, uint8_t* scratch, uint16_t* out, uint8_t* next_scratch, int64_t rows,
                      int64_t padded_rows, int64_t groups, int64_t inputs, int64_t outputs, int64_t terms,
                      int64_t block_rows, int64_t splits, int64_t workers, cudaStream_t stream) {
  const RawInput raw{x, row_stride, group_stride, int(inputs)};
  Product p{weights, weight_scales, scratch};
  p.rows = rows, p.padded_rows = padded_rows;
  p.outputs = outputs, p.tiles = (outputs + TILE - 1) / TILE, p.tiles_per_group = p.tiles / groups;
  p.chunks = (inputs + CHUNK - 1) / CHUNK, p.terms = terms;
  if (scratch == nullptr) {
    const int passes = ((p.chunks + splits - 1) / splits * rows + 31) / 32;
    const auto run = passes == 1 ? narrow::run<8, 1> : passes <= 3 ? narrow::run<8, 3> : narrow::run<8, 6>;
    return run(p, raw, out, splits, workers, stream);
  }
  p.scales = reinterpret_cast<uint16_t*>(scratch + groups * p.steps() * p.padded_rows * CHUNK);
  if (const int status = x ? run_quantize_input(p, raw, groups, stream) : 0) return status;
  if (next_scratch) {
    const NextInput next(next_scratch, p.tiles, padded_rows);
    return block_rows == 256 ? wide::run<256>(p, next, workers, stream) : wide::run<128>(p, next, workers, stream);
  }
  if (splits == 0) {
    CUtensorMap map;
    if (const int status = wide::describe_result(map, p, out)) return status;
    return block_rows == 256 ? wide::run<256>(p, map, workers, stream) : wide::run<128>(p, map, workers, stream);
  }
  const auto run = block_rows == 8    ? narrow::run<8>
                   : block_rows == 16 ? narrow::run<16>
                   : block_rows == 32 ? narrow::run<32>
                   : block_rows == 64 ? narrow::run<64>
                                      : narrow::run<128>;
  return run(p, raw, out, splits, workers, stream);
}
