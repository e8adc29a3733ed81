"""Errors that name a cause and its fix. `cli/dispatch.py` prints them without a traceback."""


class WarmcontainerError(Exception):
    """Something the user can put right. `fix` says how."""

    def __init__(self, problem: str, *, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}. Fix: {self.fix}"


class UsageError(WarmcontainerError):
    """The command line is wrong."""


class InputError(WarmcontainerError):
    """A file that the user brought cannot be used."""


class StoreError(WarmcontainerError):
    """The cache store cannot be read or written."""


class EngineError(WarmcontainerError):
    """The container engine is out of reach, or refused a request."""


class BadRequest(EngineError):
    """The engine answered with HTTP status 400: the request itself is invalid."""


class WorkloadFailed(Exception):
    """A workload of ours did not end well. The text completes "the workload ..."."""

    def __init__(self, problem: str, status: int = 1) -> None:
        super().__init__(problem)
        self.status = status


class Refused(ValueError):
    """Why a cache cannot be moved: the end of a sentence that begins with its name."""


def in_words(error: Exception) -> str:
    """Return an error as one line of a warning, for work that must go on whatever went wrong."""
    return (
        str(error)
        if isinstance(error, WarmcontainerError | WorkloadFailed | OSError)
        else repr(error)
    )
