"""The names that `cuda/frame.cu` and `webgpu/frame.wgsl` give to types."""

import onnx_ir as ir

# What a kernel computes in, by a scalar's kind. `integer` has 64 bits where the device offers them, and else 32.
COMPUTE_TYPES = {"f": "f32", "i": "integer", "b": "bool"}
STORAGE_TYPES = {
    ir.DataType.FLOAT: "f32",
    ir.DataType.FLOAT16: "f16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.FLOAT8E4M3FN: "f8",
    ir.DataType.INT8: "i8",
    ir.DataType.UINT8: "u8",
    ir.DataType.INT32: "i32",
    ir.DataType.INT64: "integer",
    ir.DataType.BOOL: "bool",
}
