"""The error that this package raises on bad input."""


class ExportError(ValueError):
    """A model cannot be exported as asked."""
