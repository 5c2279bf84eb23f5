"""Making tokens: the generator, its two engines, sampling, and text."""
