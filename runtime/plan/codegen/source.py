"""Kernels as CUDA C++ or WGSL. Only numbers and generated names reach the source, never text from a model."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import jinja2

from runtime.plan.codegen.bindings import Binding, Bindings, Layout
from runtime.plan.codegen.functions import function_source
from runtime.plan.codegen.launch import Launch, TensorMap
from runtime.plan.codegen.own_parts import with_own_parts
from runtime.plan.codegen.statements import Statements
from runtime.plan.codegen.type_names import STORAGE_TYPES
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.literals import float_literal


class SharedArray(NamedTuple):
    name: str
    type: str
    length: int


class StorageBuffer(NamedTuple):
    """A binding as WGSL declares it."""

    name: str
    access: str
    element_type: str


def generate(kernel: Kernel, layout: Layout) -> Launch:
    """Fill in the kernel's template, and wrap it in the backend's frame together with the generated functions."""
    bindings = Bindings(kernel, layout)
    functions = [
        function_source(name, function, bindings, prefetches=name in kernel.options.prefetching_functions)
        for name, function in kernel.functions.items()
    ]
    sizes = _size_definitions(kernel, bindings)
    body, shared_arrays = _render_body(kernel, bindings)
    body = with_own_parts(body, kernel, bindings)
    pointer_moves = bindings.pointer_moves()
    lengths = bindings.variables()  # the last binding to be added
    stacking = bindings.stacking

    written = kernel.writes()
    # WebGPU cannot bind one buffer both ways in a dispatch, and all scratch is one buffer.
    writable = tuple(each.buffer in written or each.buffer.kind == "scratch" for each in bindings.bound)
    frame = _cuda_frame if bindings.cuda else _wgsl_frame
    source = frame(
        kernel,
        bindings,
        writable,
        threads=kernel.threads,
        lengths=lengths,
        stacked=stacking is not None and not stacking.is_single,
        pointer_moves=pointer_moves,
        sizes=sizes,
        functions=functions,
        shared_arrays=shared_arrays,
        body=body,
    )
    return Launch(
        label=kernel.label,
        source=source,
        buffers=tuple(each.buffer for each in bindings.bound),
        writable=writable,
        starts=tuple(each.start for each in bindings.bound),
        groups=stacking.workgroups(kernel.groups) if stacking else kernel.groups,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        tiled=tuple(TensorMap(slot, *array.tile) for slot, array in enumerate(kernel.arrays.values()) if array.tile),
        kernel=kernel,
    )


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("runtime", "kernels"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["f32"] = float_literal
    return environment


def _size_definitions(kernel: Kernel, bindings: Bindings) -> list[str]:
    statements = Statements(bindings)
    for name, dim in {"GROUPS": kernel.groups, **kernel.sizes}.items():
        value = statements.dim(dim)
        if bindings.wide and not kernel.is_map:  # other templates count in 32 bits
            value = f"i32({value})"
        statements.lines.append(f"let {name} = {value};")
    return statements.lines


def _render_body(kernel: Kernel, bindings: Bindings) -> tuple[str, list[SharedArray]]:
    """The template's text, and the arrays in workgroup memory that it asks for. WGSL declares those outside it."""
    shared_arrays = []

    def declare_shared(name: str, element_type: str, count: int) -> str:
        shared_arrays.append(SharedArray(name, element_type, count))
        return ""

    variables = {"threads": kernel.threads, "cuda": bindings.cuda, "wide": bindings.wide, "shared": declare_shared}
    variables |= {f"{name}_type": STORAGE_TYPES[array.buffer.dtype] for name, array in kernel.arrays.items()}
    variables |= kernel.options.template_variables()
    return _templates().get_template(kernel.options.template).render(variables), shared_arrays


def _cuda_frame(kernel: Kernel, bindings: Bindings, writable: tuple[bool, ...], **parts: Any) -> str:
    parameters = []
    for binding, is_written in zip(bindings.bound, writable, strict=True):
        qualifier = "" if is_written else "const "
        parameters.append(f"{qualifier}{STORAGE_TYPES[binding.buffer.dtype]}* {binding.name}")
    tensor_maps = [name for name, array in kernel.arrays.items() if array.tile]
    parameters += [f"const __grid_constant__ TensorMap {name}_map" for name in tensor_maps]
    # A kernel that uses the copy engine has a multiprocessor, and all of its registers, to itself.
    blocks = kernel.options.resident_blocks or (1 if tensor_maps else None)
    attributes = [
        f"__launch_bounds__({kernel.threads}, {blocks})" if blocks else f"__launch_bounds__({kernel.threads})"
    ]
    if kernel.options.cluster_size > 1:
        attributes.append(f"__cluster_dims__({kernel.options.cluster_size})")
    template = _templates().get_template("cuda/frame.cu")
    return template.render(
        parts,
        attributes=" ".join(attributes),
        parameters=", ".join(parameters),
        warps=kernel.threads // 32,
        cluster_size=kernel.options.cluster_size,
        starts_next_kernel=kernel.options.starts_next_kernel,
        is_portable=kernel.options.template.startswith("portable/"),
    )


def _wgsl_frame(kernel: Kernel, bindings: Bindings, writable: tuple[bool, ...], **parts: Any) -> str:
    template = _templates().get_template("webgpu/frame.wgsl")
    writes_lengths = bindings.lengths in kernel.writes() and not kernel.is_map
    return template.render(
        parts,
        storage_buffers=list(map(_storage_buffer, bindings.bound, writable)),
        uses_f16=any(STORAGE_TYPES[each.buffer.dtype] == "f16" for each in bindings.bound),
        writable_lengths=[name for name, value in parts["lengths"].items() if writes_lengths and "[" in value],
        integer_type="i64" if bindings.int64 else "i32",
    )


def _storage_buffer(binding: Binding, is_written: bool) -> StorageBuffer:
    element_type = STORAGE_TYPES[binding.buffer.dtype]
    width = binding.width
    if binding.in_words:
        element_type = "u32"
        width //= 2
    if width > 1:
        element_type = f"vec{width}<{element_type}>"
    return StorageBuffer(binding.name, "read_write" if is_written else "read", element_type)
