"""A fused attention may change the rows of padding tokens. These modules prove that no real token then reads them."""
