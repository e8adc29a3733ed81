"""A team's week: CI pushes each commit's cache, and no host compiles what CI has."""

import json

import pytest

from tests.support import week
from tests.support.registry import Registry


@pytest.mark.timeout(3600)
def test_five_commits_on_three_old_hosts_and_a_new_one(wc, new_tag, tmp_path):
    repository, flags = new_tag().partition(":")[0], ["--network=none", week.weights(tmp_path)]

    def on(host, *words):
        return wc(*words, env={"WARMCONTAINER_HOME": str(tmp_path / f"store-{host}")})

    with Registry(tmp_path / "registry") as registry:
        for number in range(1, 6):
            image = week.commit(new_tag(str(number), repository), tmp_path, number)
            push = ["--include-private", "--push", registry.repository]
            said = on("ci", "warm", *push, *flags, image, *week.COMMAND).stderr
            assert (f"{number} hits, 1 misses" if number > 1 else "0 hits, 2 misses") in said
            # The third host is away for two commits.
            hosts = ["a", "b", *["c"] * (number not in (2, 3)), *["new"] * (number == 5)]
            for host in hosts:
                done = on(host, "run", "--rm", "--warm-from", registry.repository, *flags, image)
                assert done.stdout == f"{number + 1} hits, 0 misses\n", (host, done.stderr)
    for host, starts in {"a": 5, "b": 5, "c": 3, "new": 1}.items():
        (record,) = json.loads(on(host, "stats", "--json").stdout)["caches"]
        assert (record["starts"], record["warm_starts"]) == (starts, starts)
