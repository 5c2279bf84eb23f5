"""Route `tiled`: the portable tiled kernel, for any number of rows."""

from __future__ import annotations

from dataclasses import replace

from runtime.ops.matmul import choose_tile
from runtime.plan.ir.kernel import Array, Kernel, reader
from runtime.plan.ir.matmul import DenseWeight, Epilogue, Fusible, MatmulStep, QuantizedWeight
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.matmul.route import RouteLowering
from runtime.plan.lower.tiled_matmul import TiledMatmulOptions, tiled_matmul


def tiled_kernel(step: MatmulStep, program: Program, epilogue: Epilogue) -> Kernel:
    """`epilogue` has one part. It is given `m` rows for each of the step's splits."""
    (first_column,) = epilogue.part_offsets
    kernel = tiled_matmul(
        program,
        step.op_type,
        batch=step.splits,
        m=step.m,
        n=epilogue.columns,
        k=step.k,
        left=lambda _split, row, depth: step.x_element(row, depth),
        right=lambda _split, depth, column: step.weight.element(column + first_column, depth),
        epilogue=epilogue.function,
        tile=choose_tile(program.bound(step.m), epilogue.columns, program.target, step.splits),
    )
    assert isinstance(kernel.options, TiledMatmulOptions)
    options = replace(kernel.options, splits=step.splits)

    # An operand that can be read in vectors is bound as an array, in place of its function.
    functions = dict(kernel.functions)
    arrays = {}
    if _is_readable_in_vectors(step.x, step.k, program):
        del functions["left"]
        arrays["left_rows"] = Array(step.x, width=4)
        options = replace(options, left_array="left_rows")
    if isinstance(step.weight, DenseWeight) and _is_readable_in_vectors(step.weight.buffer, step.k, program):
        del functions["right"]
        arrays["right_rows"] = Array(step.weight.buffer, width=4)
        options = replace(options, right_array="right_rows", right_first_row=first_column)
    elif isinstance(weight := step.weight, QuantizedWeight) and weight.vectors is not None:
        del functions["right"]
        extents = {"column": epilogue.columns, "k": step.k}
        functions["scale"] = reader(extents, lambda column, k: weight.scale(column + first_column, k))
        functions["zero_point"] = reader(extents, lambda column, k: weight.zero_point(column + first_column, k))
        arrays["levels"] = Array(weight.vectors)
        options = replace(options, right_array="levels", right_first_row=first_column, right_level_bits=weight.bits)
    operations = 2 * step.m * epilogue.columns * step.k
    return replace(kernel, label=step.label, options=options, functions=functions, arrays=arrays, operations=operations)


def _is_readable_in_vectors(buffer: Buffer, k: int, program: Program) -> bool:
    return k % 4 == 0 and program.max_bytes(buffer) <= program.target.binding_bytes


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    return [tiled_kernel(step, program, step.epilogue)]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=1))
