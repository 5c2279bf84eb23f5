"""`fusewright.io`: what a model's inputs and outputs are for, and how to feed it step by step."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph.inference import declared_dims
from runtime.graph.requirements import Requirement
from runtime.io.json_values import has_type, parse_json

KEY = "fusewright.io"
VERSION = 1
ROLES = ("tokens", "mask", "positions", "past_length", "segments", "unknown")
# The four lengths of a step.
BATCH = "batch"
SEQUENCE = "sequence"
PAST = "past"
TOTAL = "total"
_REMEDY = "run `python -m compiler optimize` on it"
_BLOCKS = re.compile(r"\(past \+ (?P<rounding>\d{1,9})\) // (?P<size>[1-9]\d{0,8})")


def blocks_of_past(size: int, rounding: int) -> str:
    """The length of state that grows by a slot every `size` tokens."""
    return PAST if size == 1 else f"({PAST} + {rounding}) // {size}"


@dataclass(frozen=True)
class Port:
    """An input. `shape` holds sizes, the four lengths above, `blocks_of_past`, and None where neither is known.

    An input with the role `state` is fed from `output` at the next step, and starts as zeros with a past of 0.
    """

    role: str
    shape: tuple[int | str | None, ...]
    output: str | None = None

    @property
    def grows(self) -> bool:
        """Whether its shape depends on the past."""
        return any(isinstance(dim, str) and PAST in dim for dim in self.shape)


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str | None = None  # why it is not proved


@dataclass(frozen=True)
class Independence:
    """What a token's logits are proved not to depend on, for all sizes."""

    chunks: Verdict  # where the prompt is cut, among calls that end on the same side of every switch
    batch: Verdict  # the other requests of the same length in its batch
    row_lengths: Verdict  # its slot and the lengths of other rows, except inside fused ops
    switches: tuple[int, ...] = ()  # a call that ends beyond so many tokens computes all of them otherwise

    def shortest_first_call(self, length: int) -> int:
        """How many tokens of a prompt of this length must go through the model at once. The rest may be cut."""
        if not self.chunks.holds:
            return length
        return max((switch + 1 for switch in self.switches if switch < length), default=1)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    logits: str | None = None
    vocabulary: int | None = None
    max_context: int | None = None  # the model's own limit: a table of positions, or a static cache
    honours_padding: bool = False
    assumes_unpadded: bool = False
    symbols: dict[str, str] = field(default_factory=dict)  # the file's dimension names, as the four lengths
    independence: Independence | None = None  # None in a file of an earlier release
    requires: tuple[Requirement, ...] | None = None  # likewise

    def named(self, role: str) -> list[str]:
        """The names of the inputs that have this role."""
        return [name for name, port in self.inputs.items() if port.role == role]

    @property
    def state(self) -> dict[str, str]:
        """For each state input, the output that feeds it."""
        return {name: port.output for name, port in self.inputs.items() if port.output is not None}

    def obstacle(self) -> str | None:
        """Why inputs cannot be built for this model, if they cannot."""
        for name, port in self.inputs.items():
            if port.role == "unknown":
                return f"the purpose of input {name!r} is not known; name it with `optimize --role {name}=ROLE`"
            if None in port.shape:
                return f"a dimension of input {name!r} is not the batch, a length or a constant"
        if not self.named("tokens"):
            return "no input holds token ids; name one with `optimize --role NAME=tokens`"
        return None

    def restrictions(self) -> dict[str, str | None]:
        """Why a prompt is not cut into chunks, why requests share no batch, and why rows are not padded; or None."""
        assert self.independence is not None
        not_chunked = self.independence.chunks.reason
        if self.independence.switches:
            lengths = " or ".join(map(str, self.independence.switches))
            not_chunked = f"the model changes beyond {lengths} tokens, so a longer prompt's first call takes that many"
        not_padded = None
        if not self.honours_padding:
            not_padded = self.independence.row_lengths.reason or "not every layer is known to ignore padding"
        return {"not_chunked": not_chunked, "not_batched": self.independence.batch.reason, "not_padded": not_padded}

    def store(self, model: ir.Model) -> None:
        fields = asdict(self)
        if self.requires is not None:
            fields["requires"] = [each.to_json() for each in self.requires]
        model.metadata_props[KEY] = json.dumps({"version": VERSION, **fields})

    @classmethod
    def read_if_stored(cls, model: ir.Model) -> Interface | None:
        return cls.read(model) if KEY in model.metadata_props else None

    @classmethod
    def read(cls, model: ir.Model) -> Interface:
        if KEY not in model.metadata_props:
            raise ModelError(f"the model has no description of its inputs and outputs ({KEY}); {_REMEDY}")
        try:
            interface = _parse(model.metadata_props[KEY])
        except ModelError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"the model's {KEY} is damaged; {_REMEDY}") from error
        if not has_type(interface, cls) or not _is_sound(interface):
            raise ModelError(f"the model's {KEY} is damaged; {_REMEDY}")
        if not _matches(interface, model.graph):
            raise ModelError(f"the model's {KEY} does not match its inputs and outputs; {_REMEDY}")
        return interface


def _parse(text: str) -> Interface:
    fields = parse_json(text)
    version = fields.pop("version")
    if version != VERSION:
        raise ModelError(f"the model's {KEY} has version {version}, and this release reads {VERSION}; {_REMEDY}")
    ports = {}
    for name, port in fields.pop("inputs").items():
        ports[name] = Port(port["role"], tuple(port["shape"]), port["output"])
        port_shape(ports[name], lengths(1, 1, 0))  # raises for a dimension that means nothing
    if fields.get("independence") is not None:
        fields["independence"] = _parse_independence(**fields["independence"])
    if fields.get("requires") is not None:
        fields["requires"] = tuple(map(Requirement.from_json, fields["requires"]))
    return Interface(ports, **fields)


def _parse_independence(switches: list[int], **verdicts: dict[str, Any]) -> Independence:
    parsed = {name: Verdict(**verdict) for name, verdict in verdicts.items()}
    if not all(isinstance(each.holds, bool) and isinstance(each.reason, str | None) for each in parsed.values()):
        raise TypeError("a verdict is a boolean and a reason")
    if not all(isinstance(switch, int) and switch > 0 for switch in switches):
        raise TypeError("a switch is a positive length")
    return Independence(**parsed, switches=tuple(switches))


def _is_sound(interface: Interface) -> bool:
    """What the types of its fields do not say."""
    if any(count is not None and count < 1 for count in (interface.vocabulary, interface.max_context)):
        return False
    for port in interface.inputs.values():
        if port.role not in (*ROLES, "state") or (port.role == "state") != (port.output is not None):
            return False
        if any(isinstance(dim, int) and not 0 <= dim < 2**31 for dim in port.shape):
            return False
    return True


def _matches(interface: Interface, graph: ir.Graph) -> bool:
    """Whether the graph has exactly these inputs, with their ranks, and every output that is named."""
    inputs = [value for value in graph.inputs if value.const_value is None or value.name in interface.inputs]
    ranks = {value.name or "": len(declared_dims(value)) for value in inputs}  # without the weights that may be fed
    if ranks != {name: len(port.shape) for name, port in interface.inputs.items()}:
        return False
    if not all(each.fits(ranks) for each in interface.requires or ()):
        return False
    named_outputs = {interface.logits, *interface.state.values()} - {None}
    return named_outputs <= {value.name for value in graph.outputs}


def lengths(batch: Any, sequence: Any, past: Any) -> dict[str, Any]:
    """The four lengths by name. They may be numbers or symbolic."""
    return {BATCH: batch, SEQUENCE: sequence, PAST: past, TOTAL: past + sequence}


def port_shape(port: Port, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    """An input's shape for the `lengths` in `sizes`."""

    def size(dim: str) -> Any:
        blocks = _BLOCKS.fullmatch(dim)
        if blocks is None:
            return sizes[dim]
        return (sizes[PAST] + int(blocks["rounding"])) // int(blocks["size"])

    return tuple(size(dim) if isinstance(dim, str) else dim for dim in port.shape)


def step_feeds(
    model: ir.Model, interface: Interface, tokens: np.ndarray, mask: np.ndarray, state: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Inputs for `tokens` of shape `[batch, sequence]`, where `mask` covers the past too. Absent state is empty."""
    batch, sequence = tokens.shape
    past = mask.shape[1] - sequence
    feeds = {}
    for value in model.graph.inputs:
        assert value.name is not None and value.dtype is not None
        if value.name not in interface.inputs:  # a weight that may be fed
            continue
        port = interface.inputs[value.name]
        if value.name in state:
            feeds[value.name] = state[value.name]
            continue
        array = np.zeros(port_shape(port, lengths(batch, sequence, past)), value.dtype.numpy())
        if port.role == "tokens":
            array[...] = tokens
        elif port.role == "mask":  # a static cache's mask is longer than the tokens so far
            array[:, : mask.shape[1]] = mask[:, -array.shape[1] :]
        elif port.role == "positions":
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, past:]
            array[...] = positions if batch in array.shape[:-1] else positions[0]
        elif port.role == "past_length":
            array[...] = past
        feeds[value.name] = array
    return feeds
