"""The lowerings of the ops that make levels, read them, and multiply them as integers."""
