"""What the project raises on bad input: each is a `ValueError` whose message names the cause.

`runtime` and `fusewright` offer them too.
"""


class ModelError(ValueError):
    """A model cannot be read, or is not valid."""


class FeedError(ValueError):
    """An input or an argument does not fit the model."""


class BackendError(ValueError):
    """A backend is absent, or cannot do what was asked of it."""


class TooLargeError(BackendError):
    """A plan needs more than a kernel can index or a budget allows. A smaller one may do."""


class KernelError(BackendError):
    """A driver refuses one of our kernels."""
