"""Files, folders, feed files, sizes and the cache folder. Nothing here knows what a model computes."""
