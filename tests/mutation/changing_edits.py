"""Edits that change what a graph computes, often only at some sizes or values. Each returns what it did."""

import numpy as np
import onnx_ir as ir

from tests.mutation import conditions
from tests.mutation.editor import NoSite, constant_of

_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_ALIKE = (
    _ORDERS,
    ("And", "Or", "Xor"),
    ("Add", "Sub"),
    ("Mul", "Add"),
    ("Div", "Mul"),
    ("Min", "Max"),
    ("Cos", "Sin"),
    ("Exp", "Sigmoid", "Softplus"),
    ("Not", "Identity"),
    ("Neg", "Identity"),
    ("Sqrt", "Abs"),
    ("Softmax", "Hardmax"),
)
_OTHER_OPS = {op_type: [other for other in group if other != op_type] for group in _ALIKE[::-1] for op_type in group}
_READ_NUMBERS = (
    *_ORDERS,
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Where"),
    *("TopK", "Trilu", "Range", "ScatterElements", "Expand", "Pad", "And", "Or"),
)
_SWITCHES = {
    "Attention": "is_causal",
    "CumSum": "exclusive",
    "RotaryEmbedding": "interleaved",
    "TopK": "largest",
    "Trilu": "upper",
}
_ON_BY_DEFAULT = ("largest", "upper")


def _is_float(sample):
    return sample.dtype.is_floating_point()


def _constant_slots(node):
    slots = range(len(node.inputs)) if node.op_type in _READ_NUMBERS else ()
    if node.op_type in ("Expand", "Pad"):
        slots = [0] if node.op_type == "Expand" else range(2, len(node.inputs))
    return [slot for slot in slots if constant_of(node.inputs[slot]) is not None]


def _other_number(editor, number):
    if isinstance(number, bool):
        return not number
    if isinstance(number, int):
        editor.reach.lengths.add(abs(number))
        if editor.random.random() < 0.6:
            return number + editor.random.choice((-1, 1, 2))
        return editor.length()
    if number < -1000:
        return editor.random.choice((-3.0, -20.0, -100.0, 0.0))
    if abs(number) < 1e-3:
        return number + editor.random.choice((1e-4, 1e-2, 1.0))
    return number * editor.random.choice((-1, 0.5, 1.001, 1.05, 2))


def change_constant(editor):
    """All of a constant operand, or one element of it."""
    node = editor.pick(_constant_slots)
    slot = editor.random.choice(_constant_slots(node))
    contents = constant_of(node.inputs[slot]).copy()
    if not contents.size:
        raise NoSite
    place = editor.random.randrange(contents.size)
    old = contents.flat[place].item()
    new = _other_number(editor, old)
    contents.flat[place] = new
    editor.replace_operand(node, slot, contents)
    return f"element {place} of operand {slot} is {new}, not {old}"


def change_attribute(editor):
    def numbers(node):
        return [each for each in node.attributes.values() if each.type == ir.AttributeType.FLOAT]

    node = editor.pick(lambda node: node.op_type in (*_SWITCHES, "Scan") or numbers(node))
    if node.op_type == "Scan":
        directions = [0] * node.attributes.get_int("num_scan_inputs")
        directions[editor.random.randrange(len(directions))] = 1
        attribute = ir.AttrInt64s("scan_input_directions", directions)
    elif numbers(node) and (node.op_type not in _SWITCHES or editor.random.random() < 0.6):
        old = editor.random.choice(numbers(node))
        attribute = ir.AttrFloat32(old.name, _other_number(editor, old.value))
    else:
        name = _SWITCHES[node.op_type]
        attribute = ir.AttrInt64(name, 1 - node.attributes.get_int(name, int(name in _ON_BY_DEFAULT)))
    node.attributes.add(attribute)
    return f"{attribute.name} is {attribute.value}"


def change_op(editor):
    node = editor.pick(lambda node: node.op_type in _OTHER_OPS and editor.sample(node.outputs[0]).shape != ())
    op_type = editor.random.choice(_OTHER_OPS[node.op_type])
    editor.replace(node.outputs[0], lambda: getattr(editor, op_type)(*node.inputs))
    return f"becomes {op_type}"


def exchange_operands(editor):
    node = editor.pick(lambda node: node.op_type in ("Sub", "Where", "Concat") and len(node.inputs) > 1)
    first, second = node.inputs[-2:]
    node.replace_input_with(len(node.inputs) - 2, second)
    node.replace_input_with(len(node.inputs) - 1, first)
    return "its last two operands change places"


def _some_condition(editor, value, choices):
    """A condition that suits the value, sometimes narrowed to some rows or heads."""
    for condition in editor.random.sample(choices, len(choices)):
        try:
            holds = condition(editor, value)
        except NoSite:
            continue
        if condition in conditions.ON_KEYS and editor.random.random() < 0.3:
            narrower = (conditions.one_row, conditions.one_head, conditions.row_flag_input, conditions.token_id)
            if max(editor.reach.lengths, default=0) <= 300:
                also, name = _some_condition(editor, value, narrower)
                return editor.And(holds, also), f"{condition.__name__} and {name}"
        return holds, condition.__name__
    raise NoSite


def _disturb(editor, value, choices, floats):
    dtype = editor.sample(value).dtype
    words = []

    def build():
        holds, name = _some_condition(editor, value, choices)
        if dtype == ir.DataType.BOOL:
            op_type, operand = editor.random.choice((("And", None), ("And", None), ("Or", holds), ("Xor", holds)))
            words.append(f"{op_type} with {name}")
            return getattr(editor, op_type)(value, operand or editor.Not(holds))
        op_type, number = editor.random.choice(floats if dtype.is_floating_point() else (("Add", 1), ("Mul", 0)))
        words.append(f"{op_type} {number} where {name}")
        operand = editor.constant(number, dtype)
        if op_type == "Fill":
            return editor.Where(holds, operand, value)
        neutral = editor.constant(int(op_type == "Mul"), dtype)
        return getattr(editor, op_type)(value, editor.Where(holds, operand, neutral))

    editor.replace(value, build)
    return words[0]


def rule_for_keys(editor):
    """Hide, show or favour the keys that meet a condition."""
    value = editor.pick_value(lambda sample: conditions.is_query_by_key(editor, sample))
    lowest = float(np.finfo(np.float16 if editor.sample(value).dtype.bitwidth == 16 else np.float32).min)
    floats = (("Fill", lowest), ("Fill", lowest), ("Add", lowest), ("Fill", 0.0), ("Add", -2.0))
    return _disturb(editor, value, conditions.ON_KEYS, floats)


def rule_for_some(editor):
    """Change a value for some rows, heads, tokens, steps or sizes."""
    value = editor.pick_value(lambda sample: sample.shape != () and (_is_float(sample) or len(sample.shape or ()) > 1))
    return _disturb(editor, value, conditions.ON_ANY_VALUE, (("Mul", 0.5), ("Add", 0.5), ("Fill", 0.0)))


def limit_floats(editor):
    """A bound that ordinary activations do not reach, with weights that make them reach it."""
    value = editor.pick_value(_is_float)
    dtype = editor.sample(value).dtype
    limit = editor.random.choice((3, 8, 20, 100))

    def number(contents):
        return editor.constant(contents, dtype)

    forms = {
        "Clip": lambda: editor.Clip(value, number(-limit), number(limit)),
        "Min": lambda: editor.Min(value, number(limit)),
        "Max": lambda: editor.Max(value, number(-limit)),
        "reset": lambda: editor.Where(editor.Greater(editor.Abs(value), number(limit)), number(0), value),
        "Tanh": lambda: editor.Mul(editor.Tanh(editor.Div(value, number(50 * limit))), number(50 * limit)),
        "Relu": lambda: editor.Sub(value, editor.Relu(editor.Sub(value, number(limit)))),
    }
    form = editor.random.choice(["Clip", *forms])
    editor.replace(value, forms[form])
    editor.amplify(limit if dtype.bitwidth > 16 else 3)
    editor.reach.lengths.add(limit)
    return f"{form} at {limit}"


def lose_small_floats(editor):
    """A change that shows only in small activations, with weights that make them small."""
    value = editor.pick_value(_is_float)
    dtype = editor.sample(value).dtype

    def number(contents):
        return editor.constant(contents, dtype)

    forms = {
        "flushed to zero": lambda: editor.Where(editor.Less(editor.Abs(value), number(1e-5)), number(0), value),
        "plus 1e-6": lambda: editor.Add(value, number(1e-6)),
        "rounded to float16": lambda: editor.Cast(editor.Cast(value, to=ir.DataType.FLOAT16), to=dtype),
    }
    form = editor.random.choice(list(forms))
    editor.replace(value, forms[form])
    editor.amplify(1e-3)
    return form


def limit_integers(editor):
    value = editor.pick_value(lambda sample: sample.dtype == ir.DataType.INT64 and len(sample.shape or ()) > 1)
    form = editor.random.choice(("Min", "Mod", "Cast"))
    if form == "Cast":
        editor.reach.lengths.add(128)
        editor.replace(value, lambda: editor.Cast(editor.Cast(value, to=ir.DataType.INT8), to=ir.DataType.INT64))
        return "wraps around as int8"
    limit = editor.length()
    editor.replace(value, lambda: getattr(editor, form)(value, limit))
    return f"{form} {limit}"


# With how often each is drawn.
EDITS = {
    change_constant: 3,
    change_attribute: 0.7,
    change_op: 2,
    exchange_operands: 0.5,
    rule_for_keys: 9,
    rule_for_some: 5,
    limit_floats: 2.5,
    lose_small_floats: 0.7,
    limit_integers: 1.5,
}
