"""A copy of an export, and the means to change it."""

import random
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from tests.mutation.plays import Reach
from tests.mutation.regions import bodies, matrices, producers, walk

_LENGTHS = (5, 9, 17, 24, 33, 50, 64, 100, 130, 200, 300, 700, 1500, 4096, 9000, 80_000)


class NoSite(Exception):
    """The region has no place for this edit."""


class Editor:
    """`editor.Add(x, y)` inserts a node at the cursor and returns its output. Python integers become int64."""

    def __init__(self, subject, region, seed):
        self.subject = subject
        self.interface = subject.signature.interface
        self.random = random.Random(seed)
        self.model = ir.from_proto(subject.proto)
        self.reach = Reach()
        self.gains = {}  # by which to multiply weights, so that the activations reach a limit
        self.site = None
        self._unedited_nodes = list(self.model.graph.all_nodes())
        self._nodes = self.nodes_of(region)
        self._cursor = None
        self._count = 0

    def __getattr__(self, op_type):
        def insert(*operands, **attributes):
            inputs = [each if isinstance(each, ir.Value) else self.constant(each) for each in operands]
            self._count += 1
            name = f"edit_{self._count}"
            node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=f"{op_type}_{name}")
            self._cursor.append(node)
            self._cursor = node
            return node.outputs[0]

        return insert

    @contextmanager
    def before(self, node):
        """Insert before another node for a while."""
        cursor = self._cursor
        self._cursor = next(each for each, after in pairwise(node.graph) if after is node)
        yield
        self._cursor = cursor

    def constant(self, contents, dtype=None):
        return self.Constant(value=ir.tensor(np.asarray(contents, dtype and dtype.numpy())))

    def nodes_of(self, region):
        return [self._unedited_nodes[place] for place in self.subject.regions[region]]

    def move_to(self, node):
        self._cursor = node

    def sample(self, value):
        return self.subject.samples.get(value.name)

    def pick(self, suits):
        """A node of the region. Each op type is as likely as any other, and so are a body and the graph around it."""
        nodes = [node for node in self._nodes if self.sample(node.outputs[0]) and suits(node)]
        inner = [node for node in nodes if node.graph is not self.model.graph]
        if inner and self.random.random() < 0.7:
            nodes = inner
        if not nodes:
            raise NoSite
        op_type = self.random.choice(sorted({node.op_type for node in nodes}))
        self.site = self.random.choice([node for node in nodes if node.op_type == op_type])
        self._cursor = self.site
        return self.site

    def pick_value(self, suits):
        """A computed value whose sample suits."""
        return self.pick(lambda node: node.op_type != "Constant" and suits(self.sample(node.outputs[0]))).outputs[0]

    def replace(self, value, build, *, everywhere=False):
        """Put `build()` in the place of a value: for all of its readers, or sometimes for one alone."""
        readers = [*value.uses(), *([None] if value.is_graph_output() else [])]
        if readers and not everywhere and self.random.random() < 0.3:
            readers = [self.random.choice(readers)]
        new = build()
        for reader in readers:
            if reader is None:
                self._replace_output(value, new)
            else:
                reader.node.replace_input_with(reader.idx, new)

    def _replace_output(self, value, new):
        outputs = value.graph.outputs
        name = value.name
        value.name = f"{name}_unedited"
        new.name = name
        new.type = value.type
        new.shape = value.shape
        outputs[outputs.index(value)] = new

    def replace_operand(self, node, slot, contents):
        constant = ir.node("Constant", [], {"value": ir.tensor(contents)}, outputs=[ir.Value(name="edit_operand")])
        node.prepend(constant)
        node.replace_input_with(slot, constant.outputs[0])

    def amplify(self, gain):
        """Scale the nearest weights before the site."""
        start = self.site
        if start.graph is not self.model.graph:
            start = self.owner()
        sources = {source for node in walk([start], producers, matrices) for source in producers(node)}
        self.gains = {value.name: gain for node in sources for value in matrices(node)}

    def owner(self):
        """The Scan or Loop whose body holds the site."""
        return next(node for node in self.model.graph if self.site.graph in bodies(node))

    def length(self, most=None):
        """A length that the export can reach, and that the plays will cross."""
        limit = min(self.subject.signature.longest_context - 8, most or _LENGTHS[-1])
        length = self.random.choice([each for each in _LENGTHS if each <= limit] or _LENGTHS[:1])
        self.reach.lengths.add(length)
        return length

    def row(self):
        row = self.random.choice((1, 2, 4, 6, 11))
        self.reach.rows = row + 2
        return row

    def input(self, role):
        """The graph's input of that role."""
        names = self.interface.named(role)
        if not names:
            raise NoSite
        return self.named_input(names[0])

    def named_input(self, name):
        return next(value for value in self.model.graph.inputs if value.name == name)

    def new_input(self, name, dtype, shape, fill):
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self.model.graph.inputs.append(value)
        self.reach.inputs[name] = lambda *sizes: np.asarray(fill(*sizes), dtype.numpy())
        return value

    def size(self, value, axis):
        return self.Gather(self.Shape(value), axis)

    def indices(self, size, trailing_axes=0):
        """0, 1, ... along an axis that has `trailing_axes` after it."""
        return self.before_axes(self.Range(0, size, 1), trailing_axes)

    def before_axes(self, vector, count):
        return self.Unsqueeze(vector, list(range(1, count + 1))) if count else vector

    def sequence(self):
        return self.size(self.input("tokens"), 1)

    def past(self):
        if self.interface.named("past_length"):
            return self.Squeeze(self.input("past_length"))
        for name, port in self.interface.inputs.items():
            if "past" in port.shape:
                return self.size(self.named_input(name), port.shape.index("past"))
        return self.constant(0)


def constant_of(value):
    """The contents of an initializer or of a Constant node, or None."""
    tensor = value and ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
