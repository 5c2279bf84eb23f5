"""Random small graphs on a GPU backend, held against onnxruntime. See docs/extending.md."""
