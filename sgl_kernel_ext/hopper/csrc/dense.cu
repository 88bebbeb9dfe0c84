// The GEMM of a few rows by a bfloat16 weight, straight from registers.
#include "launch.cuh"
#include "mma.cuh"

constexpr int WARPS = 16;
constexpr int LOADS = 10;  // of 16 bytes per thread, all in flight at once

__device__ __forceinline__ uint4 load_weights(const __nv_bfloat16* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// A block makes 8 outputs of 8 rows, and its warps take turns along the inputs. The grid is (outputs / 8, rows / 8).
template <typename Result>
__global__ void __launch_bounds__(32 * WARPS, 2)
    dense_gemm(const __nv_bfloat16* x, int64_t row_stride, const __nv_bfloat16* weight, Result* out, int rows,
                  int inputs, int outputs) {
  __shared__ float2 parts[WARPS][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = warp * 32 + lane % 4 * 8;
  weight += int64_t(min(blockIdx.x * 8 + lane / 4, outputs - 1)) * inputs + own;
  x += min(blockIdx.y * 8 + lane / 4, rows - 1) * row_stride + own;
  pdl_launch_dependents();
  pdl_wait();
  float sums[4] = {};
  for (int first = 0; first < inputs; first += LOADS * WARPS * 32) {
    uint4 w[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (const int input = first + i * WARPS * 32; input + own < inputs) w[i] = load_weights(weight + input);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int input = first + i * WARPS * 32;
      const uint4 v = input + own < inputs ? *reinterpret_cast<const uint4*>(x + input) : uint4{};
      // Half of the instruction's 16 rows stay empty. Both operands take their inputs in the same shuffled order.
      mma_bf16(sums, {v.x, 0, v.y, 0}, w[i].x, w[i].y);
      mma_bf16(sums, {v.z, 0, v.w, 0}, w[i].z, w[i].w);
    }
  }
  parts[warp][lane] = {sums[0], sums[1]};
  __syncthreads();
  const int64_t row = blockIdx.y * 8 + threadIdx.x / 8, output = blockIdx.x * 8 + threadIdx.x % 8;
  if (threadIdx.x >= 64 || row >= rows || output >= outputs) return;
  float total = 0;
  for (int from = 0; from < WARPS; ++from) total += reinterpret_cast<float*>(parts[from])[threadIdx.x];
  out[row * outputs + output] = Result(total);
}

struct DenseArgs {
  Strided<const bf16, 2> x;
  Contiguous<const bf16, 2> weight;
  Contiguous<void, 2> out;
  int64_t out_float32;
};

extern "C" int dense(const DenseArgs& a, cudaStream_t stream) {
  const int rows = a.x.size[0], inputs = a.x.size[1], outputs = a.weight.size[0];
  const LaunchConfig config{dim3((outputs + 7) / 8, (rows + 7) / 8), 32 * WARPS};
  const auto run = [&](auto kernel) {
    return launch(kernel, config, stream, a.x.data, a.x.stride[0], a.weight.data, a.out.data, rows, inputs, outputs);
  };
  return a.out_float32 ? run(dense_gemm<float>) : run(dense_gemm<bf16>);
}
