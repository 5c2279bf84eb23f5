"""Which nodes of an export belong to its masks, scores, caches, selections, recurrences, rotations and norms.

The compiler has no say in this, so that what it overlooks is edited too.
"""

import onnx_ir as ir

PRODUCTS = ("MatMul", "Gemm", "Einsum")
ATTENTION_OPS = ("Attention", "GroupQueryAttention")
NORM_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def bodies(node):
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def operands(node):
    """The values whose contents a node reads, those of its bodies included."""
    if node.op_type in ("Shape", "Size"):
        return []
    inner = [value for body in bodies(node) for child in body for value in operands(child)]
    return [value for value in (*node.inputs, *inner) if value is not None]


def matrices(node):
    """The weights of a projection or of an embedding."""
    if node.op_type not in (*PRODUCTS, "Gather"):
        return []
    transposed = [source.inputs[0] for source in producers(node) if source.op_type == "Transpose"]
    stored = [value for value in (*operands(node), *transposed) if value.is_initializer()]
    weights = [value for value in stored if value.dtype.is_floating_point()]
    return [value for value in weights if len(value.shape) == 2 and min(value.shape) > 1]


def producers(node):
    return [value.producer() for value in operands(node) if value.producer()]


def consumers(node):
    return [user for value in node.outputs for user in value.consumers() if value in operands(user)]


def walk(starts, neighbours, stop=lambda node: False):
    """The starts, and the nodes that they lead to before any at which to stop."""
    found = set(starts)
    pending = list(starts)
    while pending:
        fresh = {node for node in neighbours(pending.pop()) if node not in found and not stop(node)}
        found |= fresh
        pending += fresh
    return found


def _around(starts, stop):
    return walk(starts, producers, stop) | walk(starts, consumers, stop)


def _ends_scores(node):
    return node.op_type in (*PRODUCTS, *ATTENTION_OPS)


def find_regions(graph, samples, interface):
    """From each region's name to its nodes. `samples` holds the shape and type of every value in one run."""

    def of_type(*op_types, rank=0):
        nodes = [node for node in graph if node.op_type in op_types]
        return [node for node in nodes if len(samples[node.outputs[0].name].shape) >= rank]

    def writers(ports):
        names = {port.output for port in ports}
        return [value.producer() for value in graph.outputs if value.name in names]

    tokens = next(value for value in graph.inputs if value.name in interface.named("tokens"))
    activations = walk([node for node in tokens.consumers() if tokens in operands(node)], consumers)
    states = [port for port in interface.inputs.values() if len(port.shape) == 4]
    caches = [port for port in states if port.grows or interface.named("past_length")]
    sequence = samples[interface.logits].shape[1]
    softmaxes = [node for node in of_type("Softmax", rank=3) if sequence in samples[node.outputs[0].name].shape]
    scores = _around(softmaxes, _ends_scores)
    waves = _around(of_type("Cos", "Sin"), lambda node: node in activations)
    selection = _around(of_type("TopK", rank=3), lambda node: _ends_scores(node) or node.op_type == "Softmax")
    masks = [node.inputs[3].producer() for node in of_type("Attention") if len(node.inputs) > 3 and node.inputs[3]]
    rotations = {user for node in waves for user in consumers(node)} | set(of_type("RotaryEmbedding"))
    return {
        "mask": (scores | walk(masks, producers)) - activations,
        "scores": _near(scores, 0) & activations | set(of_type("Attention")),
        "selection": selection,
        "cache": _cache_updates(writers(caches), activations),
        "recurrence": _recurrences(writers(port for port in states if port not in caches), activations),
        "rotary": waves | _near(rotations, 1),
        "norm": _near(of_type("ReduceMean"), 4) | set(of_type(*NORM_OPS)),
    }


def _near(starts, distance):
    """The arithmetic just before the starts, and up to `distance` nodes after them."""
    found = set(starts)
    for _ in range(distance):
        found |= {user for node in found for user in consumers(node) if not _ends_scores(user)}
    return found | {source for node in starts for source in producers(node) if not _ends_scores(source)}


def _cache_updates(writers, activations):
    """The writes, where they go, and the way from the cache to the attention."""
    return walk(writers, consumers, _ends_scores) | walk(writers, producers, lambda node: node in activations)


def _recurrences(writers, activations):
    """All between the projections of a layer that has a recurrent state."""
    before = walk(writers, producers, matrices)
    nodes = before | walk(before & activations, consumers, matrices)
    return nodes | {child for node in nodes for body in bodies(node) for child in body}
