"""CUDA kernels for Hopper GPUs, compiled on first use."""
