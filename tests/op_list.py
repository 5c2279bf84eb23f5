"""The table in docs/ops.md. `python -m tests.op_list` prints it."""

from collections import defaultdict

from runtime.graph.bodies import BODY_RULES
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from runtime.graph.quantized.operators import EXPANSIONS
from runtime.graph.views import VIEWS
from runtime.plan.lower.quantized import conversions, integer_matmul
from runtime.plan.lower.registry import DATA_MOVEMENT_OPS, LOWERINGS

_KINDS = {"f": "floats", "i": "integers", "b": "bool"}
_ROWS_ONLY = ("Fmod", "GeluTanh", "Saturate")  # forms of Mod, Gelu and Clip
_ANY = {*VIEWS, *BODY_RULES, *DATA_MOVEMENT_OPS, "Cast", "CastLike", "ConcatFromSequence", "Shape", "Size"}
_NUMBERS = {*REDUCTIONS, "ArgMax", "ArgMin", "Clip", "CumSum", "Range", "Sum", "TopK"}
_LEVELS = {*conversions.LOWERINGS, *integer_matmul.LOWERINGS, *EXPANSIONS, "com.microsoft.MatMulBnb4"}
OPS = sorted({*ELEMENTWISE, *LOWERINGS, *_ANY, *_NUMBERS, *_LEVELS} - set(_ROWS_ONLY))


def _types(op):
    if op in ELEMENTWISE:
        return ", ".join(name for kind, name in _KINDS.items() if ELEMENTWISE[op].snippet(kind))
    if op in _LEVELS:
        return "levels"
    if op in _NUMBERS:
        return "floats, integers"
    return "floats, integers, bool" if op in _ANY else "floats"


def table():
    groups = defaultdict(list)
    for op in OPS:
        groups[op.rpartition(".")[0] or "ONNX", _types(op)].append(op.rpartition(".")[2])
    rows = (f"| {domain} | {types} | {', '.join(ops)} |" for (domain, types), ops in sorted(groups.items()))
    return "\n".join(["| Domain | Types | Ops |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(table())
