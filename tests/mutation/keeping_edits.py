"""Edits that spell the same thing in another way. Each returns what it did."""

import numpy as np
import onnx_ir as ir

from tests.mutation import conditions
from tests.mutation.editor import constant_of

_OPPOSITES = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}
_MIRRORS = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual", "Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Equal", "Min", "Max")
_HIDING = -1e4


def _respell(editor, node, build):
    editor.replace(node.outputs[0], build, everywhere=True)


def negate_comparison(editor):
    node = editor.pick(lambda node: node.op_type in _OPPOSITES)
    _respell(editor, node, lambda: editor.Not(getattr(editor, _OPPOSITES[node.op_type])(*node.inputs)))
    return f"as Not({_OPPOSITES[node.op_type]})"


def compare_difference(editor):
    def compares_integers(node):
        sample = node.op_type in _OPPOSITES and editor.sample(node.inputs[0])
        return sample and sample.dtype == ir.DataType.INT64

    node = editor.pick(compares_integers)
    _respell(editor, node, lambda: getattr(editor, node.op_type)(editor.Sub(*node.inputs), 0))
    return "compares the difference with 0"


def de_morgan(editor):
    node = editor.pick(lambda node: node.op_type in ("And", "Or"))
    dual = editor.Or if node.op_type == "And" else editor.And
    _respell(editor, node, lambda: editor.Not(dual(*map(editor.Not, node.inputs))))
    return "by De Morgan's law"


def swap_operands(editor):
    node = editor.pick(lambda node: node.op_type in (*_COMMUTATIVE, *_MIRRORS))
    _respell(editor, node, lambda: getattr(editor, _MIRRORS.get(node.op_type, node.op_type))(*node.inputs[::-1]))
    return "with its operands swapped"


def swap_branches(editor):
    node = editor.pick(lambda node: node.op_type == "Where")
    condition, chosen, other = node.inputs
    _respell(editor, node, lambda: editor.Where(editor.Not(condition), other, chosen))
    return "on the opposite condition"


def idle_op(editor):
    value = editor.pick_value(lambda sample: sample.dtype.bitwidth >= 16 or sample.dtype == ir.DataType.BOOL)
    dtype = editor.sample(value).dtype
    choices = (("And", True), ("Or", False)) if dtype == ir.DataType.BOOL else (("Add", 0), ("Sub", 0), ("Mul", 1))
    op_type, neutral = editor.random.choice(choices)
    editor.replace(value, lambda: getattr(editor, op_type)(value, editor.constant(neutral, dtype)))
    return f"then {op_type} {neutral}"


def other_fill(editor):
    def fills(node):
        operands = enumerate(map(constant_of, node.inputs)) if node.op_type in ("Where", "Mul") else ()
        floats = [(slot, each) for slot, each in operands if each is not None and each.dtype.kind == "f"]
        return [(slot, each) for slot, each in floats if each.size == 1 and each.item() <= _HIDING]

    node = editor.pick(fills)
    slot, old = fills(node)[0]
    fill = editor.random.choice((-3e4, -6e4) if old.dtype == np.float16 else (-1e9, -1e20, -1e30))
    editor.replace_operand(node, slot, np.full_like(old, fill))
    return f"fills with {fill}"


def idle_condition(editor):
    """A condition on queries and keys that holds at every length that a call can have."""
    value = editor.pick_value(
        lambda sample: sample.dtype == ir.DataType.BOOL and conditions.is_query_by_key(editor, sample)
    )
    forms = {
        "q - k < 2^40": lambda queries, keys: editor.Less(editor.Sub(queries, keys), 1 << 40),
        "k >= 0": lambda queries, keys: editor.GreaterOrEqual(keys, 0),
        "q + k > -1": lambda queries, keys: editor.Greater(editor.Add(queries, keys), -1),
        "q // 2^33 = k // 2^33": lambda *both: editor.Equal(*(editor.Div(each, 1 << 33) for each in both)),
    }
    form = editor.random.choice(list(forms))
    editor.replace(value, lambda: editor.And(value, forms[form](*conditions.queries_and_keys(editor, value))))
    return f"and {form}"


# With how often each is drawn.
EDITS = {
    negate_comparison: 2,
    compare_difference: 1,
    de_morgan: 2,
    swap_operands: 2,
    swap_branches: 1,
    idle_op: 2,
    other_fill: 2,
    idle_condition: 2,
}
