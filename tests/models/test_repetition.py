"""Which layers count as the same computation, and that their copies compute what PyTorch does."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.support import on_onnxruntime

torch = pytest.importorskip("torch", reason="the export extra is not installed")
transformers = pytest.importorskip("transformers", reason="the export extra is not installed")


class Layer(torch.nn.Module):
    def __init__(self, layer_idx, body, **settings):
        super().__init__()
        self.layer_idx, self.body = layer_idx, body
        self.weight = torch.nn.Parameter(torch.randn(4))
        vars(self).update(settings)

    def forward(self, x):
        return self.body(self, x * self.weight, x)


class Stack(torch.nn.Module):
    config = transformers.PreTrainedConfig()

    def __init__(self, body, settings=lambda index: {}):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(index, body, **settings(index)) for index in range(4))

    def forward(self, input_ids, attention_mask):
        x = (input_ids * attention_mask).unsqueeze(-1) * torch.linspace(0.1, 0.4, 4)
        for layer in self.layers:
            x = layer(x)
        return (x,)


def firsts(model):
    """For each layer that has a twin, the number of the first."""
    from models.repetition import find_twins

    with torch.no_grad():
        twins = find_twins(model, [], lambda: model(torch.ones(2, 3), torch.ones(2, 3)))
    return {twin.layer.layer_idx: twin.first.layer_idx for twin in twins}


ALTERNATING = {0: 0, 1: 1, 2: 0, 3: 1}


@pytest.mark.parametrize(
    ("body", "settings", "expected"),
    [
        (lambda _, y, x: y + x, lambda i: {}, {0: 0, 1: 0, 2: 0, 3: 0}),
        (lambda self, y, x: y / (self.layer_idx + 1), lambda i: {}, {}),
        (lambda self, y, x: y - x if self.layer_idx % 2 else x - y, lambda i: {}, ALTERNATING),
        (lambda self, y, x: y * self.table, lambda i: {"table": torch.full((4,), i % 2)}, ALTERNATING),
        (lambda self, y, x: y + min(self.window, y.shape[1]), lambda i: {"window": 8 << i % 2}, ALTERNATING),
        (lambda _, y, x: x.add_(y), lambda i: {}, {}),
    ],
    ids=["same", "own number", "operand order", "constant tensor", "window past the example", "written input"],
)
def test_only_the_same_computation_is_a_twin(body, settings, expected):
    assert firsts(Stack(body, settings)) == expected


def test_layers_that_pass_a_tensor_on_the_side_have_no_twins():
    shared = []

    def body(layer, y, x):
        shared.append(y.sin())
        return y + shared[max(layer.layer_idx - 1, 0)]

    assert firsts(Stack(body)) == {}


def test_copies_read_their_own_weights_even_inside_a_branch():
    from models.tracing import trace

    def body(layer, y, x):
        return torch.cond(y.sum() > 0, lambda: x + layer.weight, lambda: y - x)

    torch.manual_seed(0)
    model = Stack(body)
    model.layers[0].weight.data.fill_(1)  # which a clean-up would drop, if it saw the weights
    assert len(firsts(model)) == 4
    exported = ir.to_proto(trace(model, decoder=False))
    for ids in (torch.arange(5)[None], -torch.arange(5)[None]):
        feeds = {"input_ids": ids.numpy(), "attention_mask": np.ones((1, 5), np.int64)}
        with torch.no_grad():
            np.testing.assert_allclose(on_onnxruntime(exported, feeds)[0], model(ids, 1)[0], atol=1e-6)
