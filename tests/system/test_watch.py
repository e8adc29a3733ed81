"""A large cache is searched again only when it may have gained a file."""

import os

import pytest

from warmcontainer.store import watch
from warmcontainer.system import tree


@pytest.mark.parametrize("new", [None, "new-entry/k", "late/k"])
def test_a_large_folder_is_watched_by_a_few_paths(tmp_path, monkeypatch, new):
    monkeypatch.setattr(watch, "_CLOCK_SLACK_S", -0.5)
    for name in [*map(str, range(3000)), "late"]:
        (tmp_path / "cache" / name).mkdir(parents=True)
    with tree.folder(str(tmp_path / "cache")) as fd:
        watch.Watch(f"{tmp_path}/record").mark_checked(fd)
        checked = watch.Watch(f"{tmp_path}/record")
        while new and os.stat(".").st_ctime <= checked.since:
            os.utime(".")
        if new:
            os.makedirs(tmp_path / "cache" / new)
        assert len(checked.paths) < 300 and checked.is_unchanged(fd) == (new is None)
