"""Every op that has a lowering of its own."""

from runtime.plan import (
    lower_attention,
    lower_elementwise,
    lower_hybrid,
    lower_indexing,
    lower_products,
    lower_ranking,
    lower_recurrence,
    lower_rotary,
    lower_rows,
    lower_sparse,
)

LOWERINGS = {
    **lower_attention.LOWERINGS,
    **lower_elementwise.LOWERINGS,
    **lower_hybrid.LOWERINGS,
    **lower_indexing.LOWERINGS,
    **lower_products.LOWERINGS,
    **lower_ranking.LOWERINGS,
    **lower_recurrence.LOWERINGS,
    **lower_rotary.LOWERINGS,
    **lower_rows.LOWERINGS,
    **lower_sparse.LOWERINGS,
}
