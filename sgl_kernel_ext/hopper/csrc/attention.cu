// Sparse attention from packed records, for heads of 512 features of which 64 rotate.
// MAX_WINDOW and MAX_PICKS bound the entries of a row.
#include "attention_narrow.cuh"
#include "attention_split.cuh"
#include "attention_stream.cuh"

template <int BLOCKS>
int launch_split(const Problem& p, int processors, cudaStream_t queue) {
  const auto kernel = split::attend<BLOCKS>;
  if (const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)) {
    return status;
  }
  const dim3 grid(p.rows, BLOCKS, (p.heads + split::kHeads - 1) / split::kHeads);
  const size_t bytes = grid.x * grid.y * grid.z <= processors ? EXCLUSIVE_SHARED_BYTES : sizeof(split::Shared);
  return launch(kernel, {grid, split::kThreads, bytes, dim3(1, BLOCKS)}, queue, p);
}

template <int GROUPS>
int launch_narrow(const Problem& p, cudaStream_t queue) {
  constexpr int kHeads = GROUPS * narrow::kGroup;
  const dim3 grid(p.rows, (p.heads + kHeads - 1) / kHeads);
  return launch(narrow::attend<GROUPS>, {grid, narrow::kThreads, sizeof(narrow::Shared<GROUPS>)}, queue, p);
}

template <int BLOCKS, typename Out>
int launch_stream(const Problem& p, Out out, int clusters, cudaStream_t queue) {
  const LaunchConfig shape{dim3(clusters, BLOCKS), stream::kThreads, sizeof(stream::Shared), dim3(1, BLOCKS)};
  return launch(stream::attend<BLOCKS, Out>, shape, queue, p, out);
}

enum class Kernel : int64_t { kSplit, kNarrow, kStream };

// A `cluster` of blocks shares the tiles of a row.
// The streaming kernel can quantise its result into a product's `scratch`, which has `padded_rows`, instead of `out`.
extern "C" int attend(const __nv_bfloat16* q, int64_t q_stride, int64_t rows, int64_t heads, const float* sink,
                      const float4* rope, int64_t positions, const int* row_table, int64_t field_stride,
                      const uint8_t* fresh, int64_t fresh_stride, const uint8_t* ring, int64_t ring_stride,
                      int64_t slots, int64_t ring_size, int64_t window, const uint8_t* pool, int64_t pages,
                      int64_t per_page, const int* page_table, int64_t page_table_stride, int64_t pages_per_slot,
                      const int* picks, int64_t picks_stride, int64_t top_k, __nv_bfloat16* out, uint8_t* scratch,
                      int64_t padded_rows, Kernel kernel, int64_t cluster, int64_t processors, cudaStream_t queue) {
  if (window > MAX_WINDOW || top_k > MAX_PICKS || per_page & (per_page - 1)) return cudaErrorInvalidValue;
  Problem p{q,           sink,         rope,         row_table,   fresh,
            ring,        pool,         page_table,   picks,       out,
            q_stride,    field_stride, fresh_stride, ring_stride, page_table_stride,
            picks_stride};
  p.rows = rows, p.heads = heads, p.window = window, p.window_tiles = (window + kTile - 1) / kTile;
  p.ring_size = ring_size, p.page_shift = per_page ? __builtin_ctzll(per_page) : 0, p.top_k = top_k;
  p.positions = positions, p.slots = slots, p.pages_per_slot = pages_per_slot, p.pages = pages;
  if (kernel == Kernel::kNarrow) return (heads <= narrow::kGroup ? launch_narrow<1> : launch_narrow<2>)(p, queue);
  if (kernel == Kernel::kStream) {
    // Both blocks of a pair need a tile, and only the window's are always there.
    if (cluster == 2 && p.window_tiles >= 2) return launch_stream<2>(p, out, rows, queue);
    const int blocks = rows < processors ? rows : processors;
    if (scratch) return launch_stream<1>(p, NextInput(scratch, heads * kHeadDim / CHUNK, padded_rows), blocks, queue);
    return launch_stream<1>(p, out, blocks, queue);
  }
  switch (cluster) {
    case 1:
      return launch_split<1>(p, processors, queue);
    case 2:
      return launch_split<2>(p, processors, queue);
    case 3:
      return launch_split<3>(p, processors, queue);
    case 4:
      return launch_split<4>(p, processors, queue);
    case 5:
      return launch_split<5>(p, processors, queue);
    case 10:
      return launch_split<10>(p, processors, queue);
    default:
      return cudaErrorInvalidValue;
  }
}
