"""Passes that turn a list of kernels into fewer or wider ones."""
