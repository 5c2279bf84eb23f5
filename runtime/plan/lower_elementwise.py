"""Lowerings of ops that compute each element from the same element of their inputs."""

from __future__ import annotations

from functools import partial, reduce

from runtime.graph.facts import MICROSOFT, Index
from runtime.ops.table import ELEMENTWISE
from runtime.plan import scalar
from runtime.plan.scalar import Scalar, Unsupported
from runtime.plan.site import Lowering, Site
from runtime.plan.tensor import Tensor


def lower_row(site: Site, row: str) -> Tensor:
    inputs, entry = site.inputs(), ELEMENTWISE[row]
    if entry.snippet(scalar.kind_of(inputs[-1 if row == "Where" else 0].dtype)) is None:
        raise Unsupported(f"no kernel takes {inputs[0].dtype.numpy().name}")
    attributes = [scalar.constant(site.op.attr(*attribute)) for attribute in entry.attributes]

    def at(index: Index) -> Scalar:
        args = [tensor.broadcast(index, site.shape) for tensor in inputs]
        if row in ("Add", "Min", "Max"):
            return reduce(partial(scalar.apply, row), args)
        if row == "Pow":
            args[1] = scalar.convert(args[1], "f")
        return scalar.apply(row, *args, *attributes)

    return site.computed(at, inputs)


def _cast(site: Site) -> Tensor:
    source = site.input(0)
    if source.dtype == site.dtype:
        return site.moved(lambda index: source.at(index), [source])
    return site.computed(lambda index: scalar.cast(source.at(index), site.dtype), [source])


def _clip(site: Site) -> Tensor:
    source, limits = site.input(0), {"Max": site.optional(1), "Min": site.optional(2)}
    old = {"Max": site.op.attr("min"), "Min": site.op.attr("max")}

    def at(index: Index) -> Scalar:
        value = source.at(index)
        for row, limit in limits.items():
            if limit is not None or old[row] is not None:
                value = scalar.apply(row, value, limit.reshaped((), ()) if limit else scalar.constant(old[row]))
        return value

    return site.computed(at, [source, *limits.values()])


def _biased(site: Site, row: str, *attributes: float) -> Tensor:
    source, bias = site.input(0), site.optional(1)

    def at(index: Index) -> Scalar:
        value = source.at(index) + bias.broadcast(index, site.shape) if bias else source.at(index)
        return scalar.apply(row, value, *map(scalar.constant, attributes))

    return site.computed(at, [source, bias])


LOWERINGS: dict[str, Lowering] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    f"{MICROSOFT}.BiasGelu": lambda site: _biased(site, "Gelu"),
    f"{MICROSOFT}.FastGelu": lambda site: _biased(site, "GeluTanh"),
    f"{MICROSOFT}.QuickGelu": lambda site: _biased(site, "Swish", site.op.attr("alpha", 1.702)),
}
