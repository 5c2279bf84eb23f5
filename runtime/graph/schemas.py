"""Whether a node is what its op's schema says, be that ONNX's or onnxruntime's.

Shape rules and passes read operands and attributes without checking them again. An attribute that the schema lacks is
let through, and so is another width of a float, because exporters run ahead of the installed schemas.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir


@dataclass(frozen=True)
class _Parameter:
    name: str
    is_optional: bool
    type_variable: str | None  # operands that share one have the same type
    dtypes: frozenset[ir.DataType]  # empty if it takes more than tensors


@dataclass(frozen=True)
class Schema:
    inputs: tuple[_Parameter, ...]  # the last one stands for any further
    input_counts: range
    output_counts: range
    attributes: Mapping[str, ir.AttributeType]
    required_attributes: tuple[str, ...]

    def structure_fault(self, node: ir.Node) -> str | None:
        if len(node.inputs) < self.input_counts.start:
            return f"needs {self.input_counts.start} inputs"
        if len(node.inputs) not in self.input_counts:
            return f"takes at most {self.input_counts.stop - 1} inputs"
        if len(node.outputs) not in self.output_counts:
            return f"cannot have {len(node.outputs)} outputs"
        for slot, value in enumerate(node.inputs):
            if value is None and not self._parameter(slot).is_optional:
                return f"lacks its input {self._parameter(slot).name}"
        for name in self.required_attributes:
            if name not in node.attributes:
                return f"lacks its attribute {name}"
        for name, attribute in node.attributes.items():
            if attribute.is_ref():
                return f"takes its attribute {name} from a function, but is in none"
            if attribute.type != self.attributes.get(name, attribute.type):
                return f"has {attribute.type.name} for its attribute {name}, not {self.attributes[name].name}"
        return None

    def type_fault(self, dtypes: Sequence[ir.DataType | None]) -> str | None:
        """`dtypes` are those of the operands, or None where one is absent or its type is not known."""
        bound: dict[str, ir.DataType] = {}
        for slot, dtype in enumerate(dtypes):
            parameter = self._parameter(slot)
            if dtype is None or not parameter.dtypes:
                continue
            if _kind(dtype) not in map(_kind, parameter.dtypes):
                return f"its input {parameter.name} cannot be {dtype.name.lower()}"
            if parameter.type_variable and bound.setdefault(parameter.type_variable, dtype) != dtype:
                return f"it mixes {bound[parameter.type_variable].name.lower()} and {dtype.name.lower()}"
        return None

    def _parameter(self, slot: int) -> _Parameter:
        return self.inputs[min(slot, len(self.inputs) - 1)]


def is_known_op(domain: str, op_type: str) -> bool:
    return onnx.defs.has(op_type, domain) or (domain, op_type) in _onnxruntime_schemas()


@cache
def schema_of(domain: str, op_type: str, opset: int) -> Schema | None:
    """None if the op is not defined at this opset."""
    if onnx.defs.has(op_type, opset, domain):
        return _converted(onnx.defs.get_schema(op_type, opset, domain))
    found = [each for each in _onnxruntime_schemas().get((domain, op_type), ()) if each.since_version <= opset]
    return _converted(max(found, key=lambda each: each.since_version)) if found else None


@cache
def _onnxruntime_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def _converted(schema: Any) -> Schema:
    allowed = {each.type_param_str: list(each.allowed_type_strs) for each in schema.type_constraints}
    return Schema(
        inputs=tuple(_converted_parameter(parameter, allowed) for parameter in schema.inputs),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(max(schema.min_output, 1), schema.max_output + 1),
        attributes={name: ir.AttributeType(int(each.type)) for name, each in schema.attributes.items()},
        required_attributes=tuple(name for name, each in schema.attributes.items() if each.required),
    )


def _converted_parameter(parameter: Any, allowed: Mapping[str, list[str]]) -> _Parameter:
    variable = getattr(parameter, "type_str", None) or parameter.typeStr  # ONNX's spelling, and onnxruntime's
    names = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    types = allowed.get(variable, [variable])
    dtypes = frozenset(names[name] for name in types) if names.keys() >= set(types) else frozenset()
    is_mixed = parameter.option.name == "Variadic" and not getattr(parameter, "is_homogeneous", False)
    is_bound = variable in allowed and not is_mixed
    return _Parameter(parameter.name, parameter.option.name == "Optional", variable if is_bound else None, dtypes)


@cache
def _kind(dtype: ir.DataType) -> str:
    if dtype.is_floating_point():
        return "float"
    return "integer" if dtype.is_integer() else dtype.name
