"""The error that this package raises on bad input."""


class ExportError(ValueError):
    """A model cannot be exported as asked."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)
