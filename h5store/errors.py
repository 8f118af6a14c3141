"""Every error that h5store raises on purpose. Each takes one message, so it survives a pipe."""


class Error(Exception):
    """The base of all h5store errors."""


class UsageError(Error, ValueError):
    """An argument or setting is wrong. The command exits with status 2."""


class OutOfRangeError(UsageError, IndexError):
    """An index names no sample."""


class UnknownNameError(UsageError, KeyError):
    """A name is not among a mapping's keys."""

    __str__ = Exception.__str__  # KeyError would quote the message


class DataError(Error):
    """An input file or record cannot be used."""


class StoreError(Error):
    """A store is missing, unfinished, damaged or cannot be written."""


class StateError(Error):
    """A loader state or split file is damaged or belongs to other data."""


class RecordError(DataError):
    """One record is bad. Whoever catches this knows the file and line, and adds them."""

    def __init__(self, message: str, reason: str = "bad record") -> None:
        super().__init__(message)
        self.reason = reason  # a short fixed phrase that the summary counts by


def first_line(error: Exception) -> str:
    """Return the start of another library's message, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")
