"""Proofs about the elements of a graph's tensors, for all sizes and all inputs. `prover.py` is the way in."""
