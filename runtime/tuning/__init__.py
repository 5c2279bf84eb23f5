"""Measuring routes on the device at hand."""
