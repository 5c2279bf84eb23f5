"""From kernels to CUDA C++ or WGSL."""
