"""The version of the Engine API that our client asks for. Docker has deprecated giving none."""

import contextlib
import os
import re

from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.store.root import Store
from warmcontainer.text.units import version_tuple

NEWEST_KNOWN = "1.52"


class ApiVersion:
    """The version for one engine. The store remembers it for as long as the socket lasts."""

    def __init__(self, endpoint: Endpoint, store: Store | None) -> None:
        self._endpoint, self._store, self._key = endpoint, store, f"api-{endpoint.url}"
        self._version, self._is_saved = "", False

    def known(self) -> str:
        """Return the version, or nothing if the engine must be asked."""
        if not self._version and self._store:
            match self._store.recall(self._key):
                case [identity, str(version)] if identity == self._identity():
                    self._version, self._is_saved = version, True
        return self._version

    def learn(self, offered: str, *, is_only_choice: bool = False) -> None:
        """Choose by the newest version that the engine offers in a reply's header."""
        if not re.fullmatch(r"\d+\.\d+", offered):
            offered = NEWEST_KNOWN
        self._version = offered if is_only_choice else min(offered, NEWEST_KNOWN, key=version_tuple)
        self._is_saved = False

    def save(self) -> None:
        """Remember the version, but create no store for that."""
        if not self._is_saved and self._store and os.path.isdir(self._store.memos_path):
            self._store.remember(self._key, [self._identity(), self._version])
            self._is_saved = True

    def _identity(self) -> int:
        with contextlib.suppress(OSError):
            return os.stat(self._endpoint.socket_path or "").st_ctime_ns
        return 0
