import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.caches import RUN, write

NAME = 'team "a" \\ größe'


def test_starts_are_counted_by_outcome_and_savings_come_only_from_a_measurement(wc, image):
    named = {"WARMCONTAINER_NAME": NAME}
    for user in "00001":  # The later ones of a kind are replayed.
        wc(*RUN, "-u", user, image, *write("TRITON_CACHE_DIR"), env=named)
    (record,) = json.loads(wc("stats", "--json").stdout)["caches"]
    assert (record["starts"], record["warm_starts"], record["saved_seconds"]) == (5, 3, None)
    assert record["misses"] == {"first-run": 1, "other-user": 1}
    assert "unknown until" in wc("stats").stdout

    bench = wc("bench", "--json", "--repeat=1", "--network=none", image, "true", env=named)
    times = json.loads(bench.stdout)
    families = text_string_to_metric_families(wc("stats", "--prometheus", NAME).stdout)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["cache"] for sample in samples} == {NAME}
    values = {(sample.name, sample.labels.get("reason")): sample.value for sample in samples}
    assert values["warmcontainer_misses_total", "other-user"] == 1
    saved_s = 3 * (times["plain_seconds"] - times["warm_seconds"])
    assert values["warmcontainer_saved_seconds", None] == saved_s
