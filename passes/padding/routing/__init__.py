"""A mixture of experts lists tokens in an order that data decides, and later puts each back."""
