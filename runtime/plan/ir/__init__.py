"""What the planner works on: scalar expressions, lazy tensors, and kernels before they are source text."""
