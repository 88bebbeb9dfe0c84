// A sum over ranks through their mailboxes. sgl_kernel_ext/mailboxes.py gives the protocol.
#pragma once
#include "hyper.cuh"

constexpr int MAX_RANKS = 8;
constexpr int PACKET_THREADS = 128;  // each with a Vector, which makes two pairs of words

// Each word is an atomic access by itself.
struct WordPair {
  uint64_t words[2];

  static __device__ __forceinline__ WordPair poll(const WordPair* source) {
    WordPair pair;
    asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(pair.words[0]), "=l"(pair.words[1])
                 : "l"(source)
                 : "memory");
    return pair;
  }
  __device__ __forceinline__ void post(WordPair* target) const {
    asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(target), "l"(words[0]), "l"(words[1]) : "memory");
  }
};

__device__ __forceinline__ int64_t now_ns() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

struct Mailboxes {
  volatile int64_t timeout_ns;
  volatile int* report;
  int64_t rank, ranks, packets;
  const WordPair* own;
  WordPair* addresses[MAX_RANKS];
  volatile int64_t calls[];

  // For a whole block, after `pdl_wait`.
  __device__ __forceinline__ Vector all_reduce(int packet, Vector partial) {
    const int64_t timeout = timeout_ns, count = calls[packet] + 1;
    const uint32_t call = count;
    const int peers = ranks, per_rank = packets * 2 * PACKET_THREADS;
    const int slot = call % 2 * peers * per_rank + packet * 2 * PACKET_THREADS + threadIdx.x;
    const WordPair* arrivals = own + slot;
    send(slot + rank * per_rank, call, partial);
    __syncthreads();  // every warp has read the count
    if (threadIdx.x == 0) calls[packet] = count;

    float sums[8];
    for (const int64_t start = now_ns();;) {
      const bool late = now_ns() - start >= timeout;
      const int missing = add_arrivals(arrivals, peers, per_rank, call, sums);
      if (missing < 0) break;
      if (late) {
        if (timeout > 0) *report = 1 + missing, timeout_ns = 0;
        for (float& sum : sums) sum = NAN;
        break;
      }
    }
    __syncwarp();
    return Vector::nearest(sums);
  }

 private:
  __device__ __forceinline__ void send(int slot, uint32_t call, Vector partial) const {
    const uint32_t* values = reinterpret_cast<const uint32_t*>(partial.pairs);
    const uint64_t tag = uint64_t(call) << 32;
    const int peers = ranks;
    WordPair* boxes[MAX_RANKS];  // no load would be moved past a store
#pragma unroll
    for (int peer = 0; peer < MAX_RANKS; ++peer) boxes[peer] = addresses[peer];
#pragma unroll
    for (int peer = 0; peer < MAX_RANKS; ++peer) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const WordPair pair{tag | values[2 * i], tag | values[2 * i + 1]};
        if (peer < peers) pair.post(boxes[peer] + slot + i * PACKET_THREADS);
      }
    }
  }

  // Returns a rank whose words are not all there yet, or -1.
  static __device__ __forceinline__ int add_arrivals(const WordPair* first, int peers, int per_rank, uint32_t call,
                                                     float (&sums)[8]) {
    WordPair arrived[MAX_RANKS][2] = {};
#pragma unroll
    for (int peer = 0; peer < MAX_RANKS; ++peer) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (peer < peers) arrived[peer][i] = WordPair::poll(first + peer * per_rank + i * PACKET_THREADS);
    }
    int missing = -1;
#pragma unroll
    for (int peer = 0; peer < MAX_RANKS; ++peer) {
      if (peer > 0 && peer >= peers) break;
      Vector part;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint64_t word = arrived[peer][i / 2].words[i % 2];
        if (word >> 32 != call) missing = peer;
        reinterpret_cast<uint32_t&>(part.pairs[i]) = word;
      }
#pragma unroll
      for (int k = 0; k < 8; ++k) sums[k] = peer ? sums[k] + part[k] : part[k];
    }
    return missing;
  }
};
