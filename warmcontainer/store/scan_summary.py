"""The few facts of an image's scan that every start needs. Loading the whole scan is too slow."""

from typing import NamedTuple

from warmcontainer.store.root import Store


class ScanSummary(NamedTuple):
    """The fields of the same names in an `Inventory`."""

    frameworks: dict[str, str] = {}  # noqa: RUF012
    miscomputing_libraries: str = ""
    server_plugin: str = ""
    may_lack_bytecode: bool = True


def memo_key(build: str) -> str:
    """Return the key of a summary. Its number grows when a scan learns to tell more."""
    return f"scanned-2-{build}"


def is_current(store: Store, build: str) -> bool:
    """Return whether this release has scanned the build."""
    return store.recall_record(memo_key(build), ScanSummary) is not None


def recall(store: Store, build: str) -> ScanSummary | None:
    """Return None if the build has not been scanned yet. An earlier release's scan serves too."""
    current = store.recall_record(memo_key(build), ScanSummary)
    return current or store.recall_record(f"scanned-{build}", ScanSummary)
