"""Quantizing the selected weights, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from compiler.quantization.blocks import Format, Packed, round_to_nearest
from compiler.quantization.calibration import Calibration
from compiler.quantization.experts import Experts
from compiler.quantization.fitting import Fitter
from compiler.quantization.matrices import Matrix, row_pieces
from compiler.quantization.moments import Moments
from compiler.quantization.progress import Progress
from compiler.quantization.rewriting import Rewriter
from compiler.quantization.selection import PASS, Selection, note
from compiler.quantization.spill import Spill
from passes.log import Record, record
from runtime.graph.weight_data import release
from runtime.ops import metadata
from runtime.ops.routing import ROUTE_KEY
from runtime.ops.shape_rules import analyse

_MAX_THREADS = 8
_TIED_EVENNESS = 0.3  # a tied table's rows are also read as they are
_METHODS = {
    "rounded": "rounded to nearest",
    "searched": "with a search for each block's range",
    "calibrated": "fitted to its inputs",
}


class Converter:
    """With `only_rounds`, there is no `calibration`. Without either, each block's range is still searched."""

    def __init__(self, form: Format, calibration: Calibration | None, *, only_rounds: bool) -> None:
        self._form = form
        self._calibration = calibration
        self._only_rounds = only_rounds

    def convert(self, model: ir.Model, selection: Selection, progress: Progress) -> list[Record]:
        log = list(_unpin(selection))
        owners: list[Matrix | Experts] = [*selection.matrices, *selection.experts]
        new_experts = []
        with Spill() as spill, ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            rewriter = Rewriter(model, spill)
            for owner in progress(owners, "quantizing", "weight"):
                if isinstance(owner, Matrix):
                    log += self._matrix_records(owner)
                    rewriter.matrix(owner, self._form, self._matrix_pieces(owner, pool))
                    release(owner.stored.value.const_value)
                else:
                    form = owner.format(self._form)
                    assert form is not None
                    log.append(self._record(owner, owner.node, "QMoE", owner.weight(0), owner.block(form)))
                    layers = [self._expert_pieces(owner, layer, form, pool) for layer in range(2)]
                    new_experts.append(rewriter.experts(owner, form, layers))
        rewriter.register_weights()
        RemoveUnusedNodesPass()(model)
        if new_experts:
            analysis = analyse(model)
            for node in new_experts:
                metadata.write(node, metadata.current(analysis, node))
        return log

    def _moments(self, owner: Matrix | Experts) -> Moments | None:
        return self._calibration.moments(owner) if self._calibration else None

    def _matrix_pieces(self, matrix: Matrix, pool: Executor) -> Iterator[Packed]:
        dtype = matrix.stored.dtype.numpy()
        if self._only_rounds:
            return (round_to_nearest(rows, self._form, dtype) for rows in row_pieces(matrix.array()))
        moments = self._moments(matrix) or Moments(matrix.depth)
        fitter = Fitter(moments, self._form, pool, evenness=_TIED_EVENNESS if matrix.gathers else 0)
        return fitter.fit(matrix.array(), dtype)

    def _expert_pieces(self, experts: Experts, layer: int, form: Format, pool: Executor) -> Iterator[Packed]:
        dtype = experts.geometry.dtype.numpy()
        matrices = experts.matrices(layer)
        moments = self._moments(experts)
        if self._only_rounds:
            yield from (round_to_nearest(matrix, form, dtype) for matrix in matrices)
        elif layer and moments and self._calibration:
            for matrix, inner in zip(matrices, self._calibration.inner_moments(experts), strict=True):
                yield from Fitter(inner, form, pool).fit(matrix, dtype)
        else:
            fitter = Fitter(moments or Moments(experts.depths[layer]), form, pool)
            for matrix in matrices:
                yield from fitter.fit(matrix, dtype)
        release(experts.weight(layer).const_value)

    def _matrix_records(self, matrix: Matrix) -> Iterator[Record]:
        for op_type, nodes in (("MatMulNBits", matrix.matmuls), ("GatherBlockQuantized", matrix.gathers)):
            for node in nodes:
                yield self._record(matrix, node, op_type, matrix.stored.value, self._form.block)

    def _record(self, owner: Matrix | Experts, node: ir.Node, op_type: str, weight: ir.Value, block: int) -> Record:
        method = "rounded" if self._only_rounds else "searched"
        if self._moments(owner):
            method = "calibrated"
        bits = self._form.bits
        blocks = f"in blocks of {block}" if block else "with a scale for each row"
        reason = f"{bits} bits {blocks}, {_METHODS[method]}"
        if isinstance(owner, Matrix) and owner.matmuls and owner.gathers:
            reason += "; the tied table is stored once"
        fields = {"decision": method, "weight": weight.name, "bits": bits, "block": block}
        return record(PASS, "note", reason, op=op_type, anchor=node.name, **fields)


def _unpin(selection: Selection) -> Iterator[Record]:
    nodes = [node for matrix in selection.matrices for node in matrix.matmuls]
    for node in (*nodes, *(experts.node for experts in selection.experts)):
        if metadata.pin_of(node):
            del node.metadata_props[ROUTE_KEY]
            yield note("its pinned route is dropped, as quantized weights have other routes", node)
