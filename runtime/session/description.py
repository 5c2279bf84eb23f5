"""What a session tells of its model, in onnxruntime's terms."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a model."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ir.Value) -> NodeArg:
        dims = value.shape or () if isinstance(value.type, ir.TensorType | None) else ()
        shape = [dim if isinstance(dim, int) else dim.value for dim in dims]
        return cls(value.name or "", type_name(value.type), shape)


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: ir.Model) -> ModelMetadata:
        return cls(
            producer_name=model.producer_name or "",
            graph_name=model.graph.name or "",
            domain=model.domain or "",
            description=model.doc_string or "",
            graph_description=model.graph.doc_string or "",
            version=_NO_VERSION if model.model_version is None else model.model_version,
            custom_metadata_map=dict(model.metadata_props),
        )


def type_name(value_type: ir.TypeProtocol | None) -> str:
    """Such as `tensor(float)`."""
    if isinstance(value_type, ir.SequenceType):
        return f"seq({type_name(value_type.elem_type)})"
    if isinstance(value_type, ir.OptionalType):
        return f"optional({type_name(value_type.elem_type)})"
    dtype = value_type.dtype if value_type else None
    return f"tensor({dtype.name.lower() if dtype else 'undefined'})"
