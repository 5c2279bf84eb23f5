"""`fusewright.proof`: what was proved of a fused node, kept on the node so that it outlives the log."""

from __future__ import annotations

import json
from collections.abc import Sequence

import onnx_ir as ir

from passes.log import Record
from runtime.io.json_values import has_type, parse_json
from runtime.ops.routing import METADATA_VERSION

PROOF_KEY = "fusewright.proof"
_NAME_PREFIX = "fusewright."  # of the nodes that any release has made


def store_proof(node: ir.Node, proved: Sequence[str], requires: Sequence[Record]) -> None:
    proof = {"version": METADATA_VERSION, "proved": list(proved), "requires": list(requires)}
    node.metadata_props[PROOF_KEY] = json.dumps(proof, separators=(",", ":"))


def stored_proof(node: ir.Node) -> Record:
    """`proved` and `requires` as the log has them. Empty if they are absent or cannot be read."""
    try:
        proof = parse_json(node.metadata_props.get(PROOF_KEY, "{}"))
    except ValueError:
        return {}
    if not isinstance(proof, dict):
        return {}
    if not has_type(proof.get("proved"), list[str]) or not has_type(proof.get("requires"), list[dict]):
        return {}
    return {"proved": proof["proved"], "requires": proof["requires"]}


def is_unproved(node: ir.Node) -> bool:
    """Whether a release that had no proofs made this fused node. An exporter's own fused nodes need none."""
    return (node.name or "").startswith(_NAME_PREFIX) and PROOF_KEY not in node.metadata_props
