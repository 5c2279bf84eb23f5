"""Every op that has a lowering of its own. The other elementwise ops are lowered from the op table."""

from runtime.plan.lower import (
    concat,
    convolution,
    elementwise,
    gather,
    norms,
    positional,
    reductions,
    rotary,
    scatter,
    softmax,
    top_k,
)
from runtime.plan.lower.dsa import node as dsa
from runtime.plan.lower.gdn import node as gdn
from runtime.plan.lower.gqa import multi_head
from runtime.plan.lower.gqa import node as gqa
from runtime.plan.lower.matmul import node as matmul
from runtime.plan.lower.moe import group_router
from runtime.plan.lower.moe import node as moe
from runtime.plan.lower.quantized import conversions, integer_matmul

LOWERINGS = {
    **concat.LOWERINGS,
    **conversions.LOWERINGS,
    **convolution.LOWERINGS,
    **dsa.LOWERINGS,
    **elementwise.LOWERINGS,
    **gather.LOWERINGS,
    **gdn.LOWERINGS,
    **gqa.LOWERINGS,
    **group_router.LOWERINGS,
    **integer_matmul.LOWERINGS,
    **matmul.LOWERINGS,
    **moe.LOWERINGS,
    **multi_head.LOWERINGS,
    **norms.LOWERINGS,
    **positional.LOWERINGS,
    **reductions.LOWERINGS,
    **rotary.LOWERINGS,
    **scatter.LOWERINGS,
    **softmax.LOWERINGS,
    **top_k.LOWERINGS,
}

# Ops that only place elements, and so take any type.
DATA_MOVEMENT_OPS = frozenset((*concat.LOWERINGS, *gather.LOWERINGS, *positional.LOWERINGS, *scatter.LOWERINGS))
# Ops whose results may be quantized levels, which no kernel computes in.
LEVEL_OPS = DATA_MOVEMENT_OPS.union(conversions.LOWERINGS)

# Ops that are lowered even for an input with no tokens, because they still hand on their state.
EMPTY_INPUT_OPS = frozenset(convolution.STATEFUL_OPS)
