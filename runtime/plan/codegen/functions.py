"""A kernel's generated functions: lambdas in CUDA, and plain functions in WGSL."""

from __future__ import annotations

from runtime.plan.codegen.bindings import Bindings
from runtime.plan.codegen.statements import Statements
from runtime.plan.codegen.type_names import COMPUTE_TYPES
from runtime.plan.ir.kernel import Function
from runtime.plan.ir.scalar import convert
from runtime.plan.ir.vectors import LANES


def function_source(name: str, function: Function, bindings: Bindings, *, prefetches: bool) -> str:
    """With `prefetches`, it takes its indices, starts its loads, and returns a lambda that takes its arguments."""
    body = Statements(bindings, vectorized=function.vectors)
    body.start_loads([store.value for store in function.stores if store.condition is None])
    if prefetches and function.result is not None:
        body.start_loads([function.result])
    num_load_lines = len(body.lines)
    run_length = LANES if function.vectors else 1
    for start in range(0, len(function.stores), run_length):
        body.store_run(function.stores[start : start + run_length])
    if function.result is not None:
        result = body.scalar(function.result if function.result.kind == "f" else convert(function.result, "i"))
        body.lines.append(f"return {_result_type(function)}({result});")

    indices = dict.fromkeys(function.indices, "integer" if bindings.wide else "i32")
    arguments = {argument.data: COMPUTE_TYPES[argument.kind] for argument in function.arguments}
    if not bindings.cuda:
        parameters = ", ".join(f"{each}: {kind}" for each, kind in (indices | arguments).items())
        arrow = "" if function.result is None else f" -> {_result_type(function)}"
        return f"fn {name}({parameters}){arrow} {{\n{_indented(body.lines)}}}"
    if not prefetches:
        return _cuda_lambda(name, indices | arguments, body.lines)
    second_call = [f"return [=]({_cuda_parameters(arguments)}) {{", *body.lines[num_load_lines:], "};"]
    return _cuda_lambda(name, indices, body.lines[:num_load_lines] + second_call)


def _result_type(function: Function) -> str:
    assert function.result is not None
    if function.result.kind == "f":
        return "f32"
    return "integer" if function.wide else "i32"


def _cuda_lambda(name: str, parameters: dict[str, str], lines: list[str]) -> str:
    return f"  auto {name} = [&]({_cuda_parameters(parameters)}) {{\n{_indented(lines)}  }};"


def _cuda_parameters(parameters: dict[str, str]) -> str:
    return ", ".join(f"{kind} {name}" for name, kind in parameters.items())


def _indented(lines: list[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)
