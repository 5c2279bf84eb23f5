"""The stages that fuse. Recognition and proofs are in each fusion's own modules."""

from __future__ import annotations

from collections.abc import Iterator

from passes.attention.fuse import AttentionFusion
from passes.builder import tidy
from passes.experts.fuse import ExpertFusion
from passes.log import Record
from passes.norms import fuse_norms
from passes.recurrence.fuse import RecurrenceFusion
from passes.recurrence.surroundings import fuse_convolutions, fuse_gated_norms
from passes.sparse.fuse import SparseFusion
from passes.stage import Stage
from runtime.ops import gdn, mha


class Norms(Stage):
    def run(self) -> Iterator[Record]:
        yield from fuse_norms(self.context.build, self.context.checker)
        tidy(self.context.model.graph)


class Recurrence(Stage):
    """Delta rules, and then the convolution before each and the gated norm after it."""

    def run(self) -> Iterator[Record]:
        context = self.context
        yield from RecurrenceFusion(context.build, context.prober, context.checker).run(context.progress)
        if any(node.op_type == gdn.OP_TYPE for node in context.model.graph):
            context.invalidate()  # an unrolled rule obscures the shapes after it, and the fused node does not
            yield from fuse_convolutions(context.build, context.checker)
            yield from fuse_gated_norms(context.build, context.checker)


class Experts(Stage):
    def run(self) -> Iterator[Record]:
        context = self.context
        records = list(ExpertFusion(context.build, context.prober, context.checker).run(context.progress))
        if records:
            context.invalidate()  # lists of tokens obscure the shapes after them, and the fused node does not
        yield from records


class SparseAttention(Stage):
    def run(self) -> Iterator[Record]:
        context = self.context
        unpadded = context.options.assume_unpadded
        fusion = SparseFusion(context.build, context.prober, context.checker, context.leaks, assume_unpadded=unpadded)
        records = fusion.run(context.progress)
        context.fused_rows += fusion.fused_rows
        context.answered.update(records)
        yield from records.values()


class Attention(Stage):
    """Every attention that no earlier stage has answered for."""

    def run(self) -> Iterator[Record]:
        context = self.context
        fusion = AttentionFusion(
            context.build,
            context.prober,
            context.checker,
            context.leaks,
            assume_unpadded=context.options.assume_unpadded,
            writes_multi_head=mha.OP_TYPE not in context.options.skipped,
        )
        yield from fusion.run(context.progress, context.answered)
        context.fused_rows += fusion.fused_rows
