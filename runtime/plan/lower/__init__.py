"""From each ONNX node to lazy tensors and kernels."""
