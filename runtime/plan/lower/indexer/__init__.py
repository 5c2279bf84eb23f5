"""The lowering of an indexer: one launch that scores the keys, and one that selects and lists them."""
