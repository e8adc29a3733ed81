"""How a command speaks to whoever started it."""

from collections.abc import Callable


class Reporter:
    """Takes a command's messages.

    Call it to inform. By default a warning goes the same way, behind its label.
    """

    def __init__(self, inform: Callable[[str], None], warn: Callable[[str], None] | None = None):
        self._inform = inform
        self.warn = warn or (lambda text: inform(f"warning: {text}"))

    def __call__(self, text: str) -> None:
        self._inform(text)
