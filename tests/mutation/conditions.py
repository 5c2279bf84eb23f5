"""Conditions that seldom hold. Each is built for a value, broadcasts against it, and records what it takes to hold."""

import numpy as np
import onnx_ir as ir

from tests.mutation.editor import NoSite
from tests.mutation.subjects import SAMPLE_BATCH, SAMPLE_SEQUENCE

INT64 = ir.DataType.INT64


def is_query_by_key(editor, sample):
    """Whether the last two axes are the queries and the keys."""
    play = editor.subject.sample_play
    if sample.shape is None or len(sample.shape) < 2 or sample.shape[-2] != play.calls[0]:
        return False
    total = play.past + play.calls[0]
    with_blocks = (total + total // 4, total + (total + 3) // 4) if play.calls[0] == SAMPLE_SEQUENCE else ()
    return sample.shape[-1] in (total, *with_blocks, editor.interface.max_context)


def queries_and_keys(editor, value):
    queries = editor.Add(editor.indices(editor.sequence(), 1), editor.past())
    play = editor.subject.sample_play
    if editor.sample(value).shape[-1] == play.past + play.calls[0]:
        return queries, editor.indices(editor.Add(editor.past(), editor.sequence()))
    return queries, editor.indices(editor.size(value, -1))


def _at_or_past(editor, index, number):
    return getattr(editor, editor.random.choice(("Equal", "GreaterOrEqual")))(index, number)


def _batch_axis(editor, value):
    shape = editor.sample(value).shape
    if not shape or shape[0] not in (SAMPLE_BATCH, None):
        raise NoSite
    return len(shape) - 1


def _token_is_special(editor):
    editor.reach.token = editor.random.randrange(5, editor.interface.vocabulary)
    return editor.Equal(editor.input("tokens"), editor.reach.token)


def window(editor, value):
    queries, keys = queries_and_keys(editor, value)
    return editor.GreaterOrEqual(editor.Sub(queries, keys), editor.length())


def blocks(editor, value):
    queries, keys = queries_and_keys(editor, value)
    size = editor.random.choice((4, 16, 64, 100))
    count = editor.random.choice((1, 2, 4, 7))
    editor.reach.lengths.add(size * count)
    return editor.GreaterOrEqual(editor.Sub(editor.Div(queries, size), editor.Div(keys, size)), count)


def same_block(editor, value):
    queries, keys = queries_and_keys(editor, value)
    size = editor.length(300)
    same = editor.Equal(editor.Div(queries, size), editor.Div(keys, size))
    return editor.And(same, editor.GreaterOrEqual(queries, size))


def stride(editor, value):
    queries, keys = queries_and_keys(editor, value)
    period = editor.length(1500)
    return editor.Equal(editor.Mod(editor.Abs(editor.Sub(queries, keys)), period), period - 1)


def one_pair(editor, value):
    queries, keys = queries_and_keys(editor, value)
    query = editor.length(700)
    key = query + editor.random.choice((-query, -3, -1, 0, 1, 2))
    return editor.And(editor.Equal(queries, query), editor.Equal(keys, key))


def first_keys(editor, value):
    queries, keys = queries_and_keys(editor, value)
    return editor.And(editor.Less(keys, 4), editor.GreaterOrEqual(queries, editor.length()))


def prefix_input(editor, value):
    _, keys = queries_and_keys(editor, value)
    prefix = editor.new_input("prefix_len", INT64, [1], lambda play, batch, total: [(10, 6, 0, 40)[play % 4]])
    return editor.Less(keys, prefix)


def window_input(editor, value):
    queries, keys = queries_and_keys(editor, value)
    size = editor.new_input("window", INT64, [], lambda play, batch, total: (6, 11)[play % 2])
    return editor.GreaterOrEqual(editor.Sub(queries, keys), size)


def documents_input(editor, value):
    """The query and the key lie in different documents."""
    queries, keys = queries_and_keys(editor, value)
    shape = editor.input("mask").shape
    if _batch_axis(editor, value) != 3 or isinstance(shape[1], int):
        raise NoSite

    def fill(play, batch, total):
        return (np.arange(total) + np.arange(batch)[:, None]) // 9

    documents = editor.new_input("document_ids", INT64, list(shape), fill)
    of_queries = editor.Gather(documents, queries, axis=1)
    of_keys = editor.Unsqueeze(editor.Gather(documents, keys, axis=1), [1])
    return editor.Unsqueeze(editor.Not(editor.Equal(of_queries, of_keys)), [1])


def position_window(editor, value):
    """A window that is measured from `position_ids`, which padding and an offset set apart from the query's slot."""
    positions = editor.input("positions")
    if _batch_axis(editor, value) != 3 or len(positions.shape) != 2:
        raise NoSite
    _, keys = queries_and_keys(editor, value)
    return editor.GreaterOrEqual(editor.Sub(editor.Unsqueeze(positions, [1, 3]), keys), editor.length(100))


def key_token(editor, value):
    """The key is one of this call's tokens, and has one particular id."""
    if _batch_axis(editor, value) != 3:
        raise NoSite
    special = editor.Cast(_token_is_special(editor), to=INT64)
    before = editor.past()
    after = editor.Sub(editor.size(value, -1), editor.Add(before, editor.sequence()))
    pads = editor.Concat([0], editor.Unsqueeze(before, [0]), [0], editor.Unsqueeze(after, [0]), axis=0)
    return editor.Unsqueeze(editor.Equal(editor.Pad(special, pads), 1), [1, 2])


def token_id(editor, value):
    shape = editor.sample(value).shape
    last = _batch_axis(editor, value)
    if SAMPLE_SEQUENCE not in shape:
        raise NoSite
    others = [axis for axis in range(1, last + 1) if axis != shape.index(SAMPLE_SEQUENCE)]
    special = _token_is_special(editor)
    return editor.Unsqueeze(special, others) if others else special


def one_row(editor, value):
    rows = editor.indices(editor.size(editor.input("tokens"), 0), _batch_axis(editor, value))
    return _at_or_past(editor, rows, editor.row())


def row_flag_input(editor, value):
    trailing_axes = _batch_axis(editor, value)
    dtype = editor.random.choice((ir.DataType.BOOL, INT64, ir.DataType.FLOAT))
    on = 1 if dtype == ir.DataType.BOOL else editor.random.choice((1, 7, 1000))
    batch_dim = editor.input("tokens").shape[0]
    flags = editor.new_input("row_flag", dtype, [batch_dim], lambda play, batch, total: ~np.arange(batch) % 2 * on)
    is_on = flags if dtype == ir.DataType.BOOL else editor.Equal(flags, editor.constant(on, dtype))
    return editor.before_axes(is_on, trailing_axes)


def one_head(editor, value):
    """One index of an axis of fixed size: a head, or a channel."""
    shape = editor.sample(value).shape or ()
    axes = [axis for axis, size in enumerate(shape) if axis and (size is None or size in (2, 3, 4, 6, 8, 16, 32))]
    if not axes:
        raise NoSite
    axis = editor.random.choice([axes[0], *axes])
    indices = editor.indices(editor.size(value, axis), len(shape) - axis - 1)
    return editor.Equal(indices, editor.random.randrange(shape[axis] or 3))


def late_token(editor, value):
    """By its number in the call."""
    shape = editor.sample(value).shape or ()
    if SAMPLE_SEQUENCE not in shape:
        raise NoSite
    indices = editor.indices(editor.sequence(), len(shape) - shape.index(SAMPLE_SEQUENCE) - 1)
    return _at_or_past(editor, indices, editor.length(editor.subject.signature.longest_call))


def late_step(editor, value):
    """By the number of the step of a Loop or Scan, which gets a further input to scan for it."""
    body = editor.site.graph
    if body is editor.model.graph:
        raise NoSite
    owner = editor.owner()
    step = body.inputs[0] if owner.op_type == "Loop" else _scan_steps(editor, owner, body)
    return _at_or_past(editor, step, editor.length(editor.subject.signature.longest_call))


def _scan_steps(editor, scan, body):
    with editor.before(scan):
        steps = editor.indices(editor.sequence())
    scan.resize_inputs(len(scan.inputs) + 1)
    scan.replace_input_with(len(scan.inputs) - 1, steps)
    scan.attributes.add(ir.AttrInt64("num_scan_inputs", scan.attributes.get_int("num_scan_inputs") + 1))
    for name in ("scan_input_axes", "scan_input_directions"):
        if name in scan.attributes:
            scan.attributes.add(ir.AttrInt64s(name, [*scan.attributes.get_ints(name), 0]))
    body.inputs.append(ir.Value(name="edit_step", type=ir.TensorType(INT64), shape=ir.Shape([])))
    return body.inputs[-1]


def long_call(editor, value):
    return _at_or_past(editor, editor.sequence(), editor.length(editor.subject.signature.longest_call))


def long_context(editor, value):
    return _at_or_past(editor, editor.Add(editor.past(), editor.sequence()), editor.length())


def large_batch(editor, value):
    return editor.Greater(editor.size(editor.input("tokens"), 0), editor.row())


ON_KEYS = (
    window,
    blocks,
    same_block,
    stride,
    one_pair,
    first_keys,
    prefix_input,
    window_input,
    documents_input,
    position_window,
    key_token,
)
ON_ANY_VALUE = (
    token_id,
    one_row,
    row_flag_input,
    one_head,
    late_token,
    late_step,
    late_step,
    long_call,
    long_context,
    large_batch,
)
