"""The progress of precompiling: a bar on a terminal, an occasional line in a log."""

import sys
import time
from typing import TYPE_CHECKING

from warmcontainer.cli.messages import say

if TYPE_CHECKING:
    from warmcontainer.launch.warm import Watch
    from warmcontainer.precompile.precompiler import Progress

_WIDTH = 30
_LOG_EVERY_S = 10


def bar(share: float, width: int = _WIDTH) -> str:
    """At least a sliver for any share above zero, in characters that the stream can encode."""
    is_unicode = "utf" in (sys.stdout.encoding or "").lower()
    eighths = max(share > 0, round(share * width * 8))
    if not is_unicode:
        return ("#" * -(-eighths // 8)).ljust(width)
    return ("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()).ljust(width)


def precompile_bar() -> "Watch":
    logged_at = time.monotonic()

    def show(progress: "Progress") -> None:
        nonlocal logged_at
        is_done = progress.done_modules == progress.total_modules
        text = f"[{bar(progress.done_share)}] {progress}"
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="\n" if is_done else "", file=sys.stderr, flush=True)
        elif time.monotonic() - logged_at > _LOG_EVERY_S:
            logged_at = time.monotonic()
            say(text)

    return show
