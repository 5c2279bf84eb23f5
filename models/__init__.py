"""Sources of ONNX models: Hugging Face exports, real layer shapes with seeded weights, and the demo model."""
