// Sparse attention from packed records, for heads of 512 features of which 64 rotate.
// MAX_WINDOW and MAX_PICKS bound the entries of a row.
#include "attention_narrow.cuh"
#include "attention_split.cuh"
#include "attention_stream.cuh"

template <int BLOCKS>
int launch_split(const Params& p, int sms, cudaStream_t queue) {
  const auto kernel = split::attend<BLOCKS>;
  if (const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)) {
    return status;
  }
  const dim3 grid(p.rows, BLOCKS, (p.heads + split::kHeads - 1) / split::kHeads);
  const size_t bytes = grid.x * grid.y * grid.z <= sms ? EXCLUSIVE_SHARED_BYTES : sizeof(split::Shared);
  return launch(kernel, {grid, split::kThreads, bytes, dim3(1, BLOCKS)}, queue, p);
}

template <int GROUPS>
int launch_narrow(const Params& p, cudaStream_t queue) {
  constexpr int kHeads = GROUPS * narrow::kGroup;
  const dim3 grid(p.rows, (p.heads + kHeads - 1) / kHeads);
  return launch(narrow::attend<GROUPS>, {grid, narrow::kThreads, sizeof(narrow::Shared<GROUPS>)}, queue, p);
}

template <int BLOCKS, typename Out>
int launch_stream(const Params& p, Out out, int clusters, cudaStream_t queue) {
  const LaunchConfig shape{dim3(clusters, BLOCKS), stream::kThreads, sizeof(stream::Shared), dim3(1, BLOCKS)};
  return launch(stream::attend<BLOCKS, Out>, shape, queue, p, out);
}

enum class Kernel : int64_t { kSplit, kNarrow, kStream };

struct AttendArgs {
  Strided<const bf16, 3> q;
  Unaligned<const float, 1> sink;
  Contiguous<const float, 3> rope;
  Unaligned<const int, 2> row_table;
  Strided<const uint8_t, 2> fresh;
  Strided<const uint8_t, 3> ring;
  int64_t window;
  Optional<Contiguous<const uint8_t, 3>> pool;
  Optional<Unaligned<const int, 2>> page_table;
  Optional<Unaligned<const int, 2>> picks;
  Optional<Contiguous<bf16, 3>> out;
  Optional<Contiguous<uint8_t, 1>> quantized;  // the next GEMM's input, which the streaming kernel can write instead
  int64_t padded_rows;                         // of `quantized`
  int64_t kernel;
  int64_t cluster;  // the blocks that share a row
  int64_t sms;
};

extern "C" int attend(const AttendArgs& a, cudaStream_t queue) {
  const int rows = a.q.size[0], heads = a.q.size[1], per_page = a.pool.size[1], cluster = a.cluster, sms = a.sms;
  if (a.window > MAX_WINDOW || a.picks.size[1] > MAX_PICKS || per_page & (per_page - 1)) return cudaErrorInvalidValue;
  if ((heads > 1 && a.q.stride[1] != kHeadDim) || a.ring.stride[1] != kQ8Bytes) return cudaErrorInvalidValue;
  Params p{a.q.data,    a.sink.data, a.rope.as<const float4>(), a.row_table.data, a.fresh.data,
            a.ring.data, a.pool.data, a.page_table.data,         a.picks.data,     a.out.data};
  p.q_stride = a.q.stride[0], p.field_stride = a.row_table.stride[0], p.fresh_stride = a.fresh.stride[0];
  p.ring_stride = a.ring.stride[0], p.page_table_stride = a.page_table.stride[0], p.picks_stride = a.picks.stride[0];
  p.rows = rows, p.heads = heads, p.window = a.window, p.window_tiles = (a.window + kTile - 1) / kTile;
  p.ring_size = a.ring.size[1], p.page_shift = per_page ? __builtin_ctzll(per_page) : 0, p.top_k = a.picks.size[1];
  p.positions = a.rope.size[0], p.slots = a.ring.size[0];
  p.pages_per_slot = a.page_table.size[1], p.pages = a.pool.size[0];
  const Kernel kernel = Kernel(a.kernel);
  if (kernel == Kernel::kNarrow) return (heads <= narrow::kGroup ? launch_narrow<1> : launch_narrow<2>)(p, queue);
  if (kernel == Kernel::kStream) {
    // Both blocks of a pair need a tile, and only the window's are always there.
    if (cluster == 2 && p.window_tiles >= 2) return launch_stream<2>(p, p.out, rows, queue);
    const int blocks = rows < sms ? rows : sms;
    if (p.out) return launch_stream<1>(p, p.out, blocks, queue);
    return launch_stream<1>(p, NextInput(a.quantized.data, heads * kHeadDim / CHUNK, a.padded_rows), blocks, queue);
  }
  switch (cluster) {
    case 1:
      return launch_split<1>(p, sms, queue);
    case 2:
      return launch_split<2>(p, sms, queue);
    case 3:
      return launch_split<3>(p, sms, queue);
    case 4:
      return launch_split<4>(p, sms, queue);
    case 5:
      return launch_split<5>(p, sms, queue);
    case 10:
      return launch_split<10>(p, sms, queue);
    default:
      return cudaErrorInvalidValue;
  }
}
