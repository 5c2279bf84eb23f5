"""`Engine`: many requests on one copy of the weights. The scheduler decides, and a model carries it out."""
