"""Every op that has a lowering of its own."""

from runtime.plan.lower import elementwise, hybrid, indexing, norms, reductions, rotary, softmax, top_k
from runtime.plan.lower.dsa import node as dsa
from runtime.plan.lower.gdn import node as gdn
from runtime.plan.lower.gqa import node as gqa
from runtime.plan.lower.matmul import node as matmul

LOWERINGS = {
    **gqa.LOWERINGS,
    **elementwise.LOWERINGS,
    **hybrid.LOWERINGS,
    **indexing.LOWERINGS,
    **matmul.LOWERINGS,
    **top_k.LOWERINGS,
    **gdn.LOWERINGS,
    **rotary.LOWERINGS,
    **norms.LOWERINGS,
    **reductions.LOWERINGS,
    **softmax.LOWERINGS,
    **dsa.LOWERINGS,
}
