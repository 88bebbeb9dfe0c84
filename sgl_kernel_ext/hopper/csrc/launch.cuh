// Launching: the types of a launcher's arguments, and programmatic dependent launch (PDL), under which a kernel may
// start, and fetch what no kernel writes, before its predecessor ends.
//
// A source exports `extern "C" int some_name(const SomeNameArgs&, cudaStream_t)`. launch.py reads that struct from the
// source, so it holds one field on a line: a tensor type from below, `int64_t` or `float`.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

using bf16 = __nv_bfloat16;

// A tensor whose last stride is 1. T is bf16, float, uint8_t, int, int64_t, bool, or void for any dtype.
template <typename T, int RANK>
struct Unaligned {
  T* data;
  int64_t size[RANK], stride[RANK];  // in elements

  template <typename U>
  __host__ __device__ U* as() const {
    return reinterpret_cast<U*>(data);
  }
};

// The same, with its address and its other strides multiples of 16 bytes.
template <typename T, int RANK>
using Strided = Unaligned<T, RANK>;

// A contiguous tensor whose address is a multiple of 16 bytes.
template <typename T, int RANK>
using Contiguous = Unaligned<T, RANK>;

// A tensor that may be None, which arrives as all zeros.
template <typename Tensor>
using Optional = Tensor;

// Lets the next kernel in the stream start.
__device__ __forceinline__ void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once all earlier kernels have ended. Every kernel calls it, and before that may only read weights:
// an earlier kernel may still be using the memory that this one's outputs were given.
__device__ __forceinline__ void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Blocks that ask for this much shared memory cannot pair up on one SM while another stands idle.
constexpr size_t EXCLUSIVE_SHARED_BYTES = 114 * 1024;

// launch.py sets this. Without PDL, the two instructions above do nothing.
extern "C" {
bool pdl_enabled = true;
}

struct LaunchConfig {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  dim3 cluster = dim3(1);
};

template <typename... Params, typename... Args>
int launch(void (*kernel)(Params...), LaunchConfig config, cudaStream_t stream, Args... args) {
  if (config.shared_bytes > 0) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(config.shared_bytes));
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = pdl_enabled;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {config.cluster.x, config.cluster.y, config.cluster.z};
  const bool clustered = config.cluster.x * config.cluster.y * config.cluster.z > 1;
  const unsigned count = clustered ? 2 : 1;
  const cudaLaunchConfig_t full{config.grid, config.block, config.shared_bytes, stream, attributes, count};
  return cudaLaunchKernelEx(&full, kernel, static_cast<Params>(args)...);
}
