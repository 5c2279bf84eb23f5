"""Files, folders, sizes and the cache folder. Nothing here knows what a model computes."""
