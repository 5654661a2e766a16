"""The package's exceptions."""


class BerthError(Exception):
    """A request was refused, or no gateway answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if there was an answer."""


class JobFailedError(BerthError):
    """A function's job ended with neither a result nor an exception."""
