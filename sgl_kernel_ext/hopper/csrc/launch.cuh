// Programmatic dependent launch: a kernel may start, and fetch what no kernel writes, before its predecessor ends.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>

// Lets the next kernel in the stream start.
__device__ __forceinline__ void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once all earlier kernels have ended. Every kernel calls it, and before that may only read weights:
// an earlier kernel may still be using the memory that this one's outputs were given.
__device__ __forceinline__ void await_predecessors() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Blocks that ask for this much shared memory cannot pair up on one multiprocessor while another stands idle.
constexpr size_t EXCLUSIVE_SHARED_BYTES = 114 * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  dim3 cluster = dim3(1);
};

template <typename... Params, typename... Args>
int launch(void (*kernel)(Params...), LaunchShape shape, cudaStream_t stream, Args... args) {
  if (shape.shared_bytes > 0) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shape.shared_bytes));
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  const bool clustered = shape.cluster.x * shape.cluster.y * shape.cluster.z > 1;
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, attributes, clustered ? 2u : 1u};
  return cudaLaunchKernelEx(&config, kernel, static_cast<Params>(args)...);
}
