"""The error that this package raises on bad input."""


class ExportError(ValueError):
    """A model cannot be exported as asked."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
