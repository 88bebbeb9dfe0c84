// Sparse attention from packed records, for heads of 512 features of which 64 rotate.
// MAX_WINDOW bounds a row's window. With MIXED_RECORDS, it may have any number of other entries, and otherwise
// MAX_PICKS. With QUERY_NORM, each head of the queries is first scaled to unit RMS.
#include <algorithm>
#include <numeric>

#include "attention_narrow.cuh"
#include "attention_split.cuh"
#include "attention_stream.cuh"

template <int HEADS, int BLOCKS>
int launch_split(const Params& p, int sms, cudaStream_t queue) {
  using Block = split::Block<HEADS, BLOCKS>;
  static_assert(sizeof(typename Block::Shared) <= 227 * 1024);
  const dim3 grid(p.rows, BLOCKS, (p.heads + HEADS - 1) / HEADS);
  const size_t least = grid.x * grid.y * grid.z <= sms ? EXCLUSIVE_SHARED_BYTES : 0;
  const size_t bytes = std::max(sizeof(typename Block::Shared), least);
  return launch(split::attend<HEADS, BLOCKS>, {grid, Block::kThreads, bytes, dim3(1, BLOCKS)}, queue, p);
}

template <int HEADS, typename Out>
int launch_narrow(const Params& p, Out out, cudaStream_t queue) {
  const dim3 grid(p.rows, (p.heads + HEADS - 1) / HEADS);
  return launch(narrow::attend<HEADS, Out>, {grid, narrow::kThreads, sizeof(narrow::Shared<HEADS>)}, queue, p, out);
}

template <int BLOCKS, typename Out>
int launch_stream(const Params& p, Out out, int sms, cudaStream_t queue) {
  const int shares = (p.heads + stream::kHeads - 1) / stream::kHeads;
  const dim3 grid(BLOCKS == 1 ? std::min(p.rows, sms / shares) : p.rows, BLOCKS, shares);
  const LaunchConfig config{grid, stream::kThreads, sizeof(stream::Shared), dim3(1, BLOCKS)};
  return launch(stream::attend<BLOCKS, Out>, config, queue, p, out);
}

enum class Kernel : int64_t { kSplit, kNarrow, kStream };

struct AttendArgs {
  Strided<const bf16, 3> q;
  Unaligned<const float, 1> sink;
  Contiguous<const float, 3> rope;
  Unaligned<const int, 2> row_table;
  Unaligned<const uint8_t, 2> fresh;
  Unaligned<const uint8_t, 3> ring;
  int64_t window;
  int64_t block_rows;
  Optional<Unaligned<const uint8_t, 3>> pool;
  Optional<Unaligned<const int, 2>> page_table;
  Optional<Unaligned<const int, 2>> picks;  // without them, a row takes all the entries that it sees at `ratio`
  int64_t ratio;
  float q_eps;
  Optional<Contiguous<bf16, 3>> out;
  Optional<Contiguous<uint8_t, 1>> quantized;  // the next GEMM's input, which all but the split kernel can write
  int64_t padded_rows;                         // of `quantized`
  int64_t kernel;
  int64_t block_heads;
  int64_t cluster;
  int64_t sms;
};

// Whether a tensor holds records of this size, which can be loaded in the widest pieces that divide it.
template <int RANK>
bool holds_records(const Unaligned<const uint8_t, RANK>& records, int bytes) {
  int64_t offsets = reinterpret_cast<int64_t>(records.data);
  for (int i = 0; i < RANK - 1; ++i) offsets |= records.size[i] > 1 ? records.stride[i] : 0;
  const bool adjacent = RANK == 2 || records.size[1] == 1 || records.stride[1] == bytes;
  return records.size[RANK - 1] == bytes && adjacent && offsets % std::gcd(bytes, 16) == 0;
}

extern "C" int attend(const AttendArgs& a, cudaStream_t queue) {
  const int rows = a.q.size[0], heads = a.q.size[1], per_page = a.pool.size[1], sms = a.sms;
  const int top_k = a.picks.data ? a.picks.size[1] : a.page_table.size[1] * per_page;
  if (a.window > MAX_WINDOW || (!kSegments && top_k && (top_k > MAX_PICKS || !a.picks.data))) {
    return cudaErrorInvalidValue;
  }
  if ((heads > 1 && a.q.stride[1] != kHeadDim) || per_page & (per_page - 1)) return cudaErrorInvalidValue;
  if (!holds_records(a.fresh, kWindowBytes) || !holds_records(a.ring, kWindowBytes)) return cudaErrorInvalidValue;
  if (top_k && (!holds_records(a.pool, kEntryBytes) || a.pool.stride[0] != per_page * kEntryBytes)) {
    return cudaErrorInvalidValue;
  }
  Params p{a.q.data,    a.sink.data, a.rope.as<const float4>(), a.row_table.data, a.fresh.data,
           a.ring.data, a.pool.data, a.page_table.data,         a.picks.data,     a.out.data};
  p.q_stride = a.q.stride[0], p.field_stride = a.row_table.stride[0], p.fresh_stride = a.fresh.stride[0];
  p.ring_stride = a.ring.stride[0], p.page_table_stride = a.page_table.stride[0], p.picks_stride = a.picks.stride[0];
  p.rows = rows, p.heads = heads, p.window = a.window, p.window_tiles = (a.window + kTile - 1) / kTile;
  p.ring_size = a.ring.size[1], p.page_shift = per_page ? __builtin_ctzll(per_page) : 0, p.top_k = top_k;
  p.positions = a.rope.size[0], p.slots = a.ring.size[0];
  p.pages_per_slot = a.page_table.size[1], p.pages = a.pool.size[0];
  p.block_rows = a.block_rows, p.ratio = a.ratio, p.q_eps = a.q_eps;
  const NextInput next(a.quantized.data, heads * kHeadDim / CHUNK, a.padded_rows);
  if (Kernel(a.kernel) == Kernel::kStream) {
    if (p.out) return (a.cluster == 2 ? launch_stream<2, bf16*> : launch_stream<1, bf16*>)(p, p.out, sms, queue);
    return launch_stream<1>(p, next, sms, queue);
  }
  if (Kernel(a.kernel) == Kernel::kNarrow) {
    const auto narrow = [&](auto out) {
      return a.block_heads == 8 ? launch_narrow<8>(p, out, queue) : launch_narrow<16>(p, out, queue);
    };
    return p.out ? narrow(p.out) : narrow(next);
  }
  const int tiles = p.window_tiles + (std::min(top_k, MAX_PICKS) + kTile - 1) / kTile;
  if (tiles > split::kMaxTiles || tiles + (kMixed ? 0 : p.window_tiles) > split::kMaxValueTiles) return cudaErrorInvalidValue;
#define SPLIT(HEADS, BLOCKS) \
  if (a.block_heads == HEADS && a.cluster == BLOCKS) return launch_split<HEADS, BLOCKS>(p, sms, queue)
  SPLIT(8, 8);
  SPLIT(16, 8);
#if MIXED_RECORDS  // fewer blocks cannot hold them
  SPLIT(32, 8);
#else
  SPLIT(8, 4);
  SPLIT(16, 4);
  SPLIT(32, 4);
#endif
  return cudaErrorInvalidValue;
}
