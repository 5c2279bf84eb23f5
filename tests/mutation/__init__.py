"""Edits real exports at random, optimizes each mutant, and compares it with itself before optimizing."""
