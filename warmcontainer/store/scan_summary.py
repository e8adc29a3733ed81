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
    return f"scanned-{build}"


def recall(store: Store, build: str) -> ScanSummary | None:
    """Return None if the build has not been scanned yet."""
    return store.recall_record(memo_key(build), ScanSummary)
