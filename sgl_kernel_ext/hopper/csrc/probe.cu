// A kernel that start-up builds and launches first, to find a broken compiler or driver before the weights load.
#include "launch.cuh"

__global__ void increment(int* value) {
  pdl_wait();
  ++*value;
}

struct ProbeArgs {
  Contiguous<int, 1> value;
};

extern "C" int probe(const ProbeArgs& a, cudaStream_t stream) {
  return launch(increment, LaunchConfig{dim3(1), dim3(1)}, stream, a.value.data);
}
