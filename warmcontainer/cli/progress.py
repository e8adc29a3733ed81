"""The progress of precompiling: a bar on a terminal, an occasional line in a log."""

import math
import sys
import time

from warmcontainer.cli.messages import say
from warmcontainer.precompile.precompiler import Progress
from warmcontainer.warming.warm import Watch

_WIDTH = 30
_LOG_EVERY_S = 10


def bar(share: float, width: int = _WIDTH) -> str:
    """Draw a share as a bar, in characters that stdout can encode. Any share above 0 shows."""
    is_unicode = "utf" in (sys.stdout.encoding or "").lower()
    eighths = max(1, round(share * width * 8)) if share > 0 else 0
    if not is_unicode:
        return ("#" * math.ceil(eighths / 8)).ljust(width)
    return ("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()).ljust(width)


def redraw(text: str) -> bool:
    """Replace the terminal's last line. False if there is no terminal."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    return sys.stderr.isatty()


def precompile_bar() -> Watch:
    """Return a callback that shows precompiling's progress."""
    logged_at = time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal logged_at
        is_done = progress.done_modules == progress.total_modules
        text = f"[{bar(progress.done_share)}] {progress}"
        if (
            not redraw(f"{text}\n" if is_done else text)
            and time.monotonic() - logged_at > _LOG_EVERY_S
        ):
            logged_at = time.monotonic()
            say(text)

    return show
