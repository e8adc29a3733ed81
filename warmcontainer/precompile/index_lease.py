"""Make a workload wait for modules that workers are compiling, instead of compiling them again.

The driver opens `index` for every look-up, and an open waits while the file is under a write
lease. The kernel ends a lease when its holder dies, or 45 s after someone starts waiting, so
this cannot hang a workload. Where leases do not work, the workload simply does not wait.
"""

import contextlib
import fcntl
import signal
import time
from typing import BinaryIO

from warmcontainer.store import driver_cache
from warmcontainer.system import tree

# Let go before the kernel would, so that we know whether we hold it.
_RENEW_S = 40


class IndexLease:
    """A write lease on one driver cache's index."""

    def __init__(self, cache_fd: int) -> None:
        self._cache_fd = cache_fd
        self._index: BinaryIO | None = None
        self._calm_at = 0.0
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # Sent when someone starts waiting.

    @property
    def is_awaited(self) -> bool:
        """Whether a workload is waiting for the lease right now."""
        return bool(self._index and fcntl.fcntl(self._index, fcntl.F_GETLEASE) != fcntl.F_WRLCK)

    def set(self, wanted: bool) -> None:
        """Take or release the lease.

        Call this often: the lease cannot be had while the driver has the file open.
        """
        if not self.is_awaited:
            self._calm_at = time.monotonic()
        if self._index and (not wanted or time.monotonic() - self._calm_at > _RENEW_S):
            self.close()
        elif wanted and not self._index:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                index = stack.enter_context(tree.open_file(self._cache_fd, driver_cache.INDEX))
                fcntl.fcntl(index, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                self._index = index
                stack.pop_all()

    def close(self) -> None:
        if self._index:
            self._index.close()
            self._index = None
