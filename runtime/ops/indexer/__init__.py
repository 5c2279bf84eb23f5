"""The indexer of a sparse model: the ordinary nodes that score keys, take the top k, and list them for an attention.

No op stands for it. It is recognised here, for the planner to fuse and for the compiler's log to describe.
"""

from runtime.ops.indexer.find import Indexer, Indexers, find_indexers, indexer_facts

__all__ = ["Indexer", "Indexers", "find_indexers", "indexer_facts"]
