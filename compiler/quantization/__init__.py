"""`quantize`: a model's weights in 4 or 8 bits."""
