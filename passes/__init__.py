"""Analyses of a graph and rewrites on it. Internal: use `compiler.optimize`."""
