"""The tags of cache images, and the label of baked ones."""

import pytest

from warmcontainer.doctor import findings_bake
from warmcontainer.errors import UsageError
from warmcontainer.planner import bake_label
from warmcontainer.transfer.cache_image import parse_reference, tag_for

KEY = {"tag": "1", "driver": "580.1.1", "arch": "sm_90", "image": "ab", "gpu": "H100", "cpu": "x"}
# Version 1 as docs/transfer-formats.md gives it. Every release must read this.
LABELS = {
    "io.warmcontainer.baked": '{"format": 1, "bakes": [{"base": "app:1", "base_id": "sha256:ab", '
    '"driver": "580.10.1", "arch": "sm_75+sm_90", "kinds": ["cuda"], "hardware": ""}]}'
}


@pytest.mark.parametrize(
    ("scope", "fields"),
    [
        ("driver", {"driver", "arch"}),
        ("tag", {"tag", "driver", "arch"}),
        ("image", {"image", "gpu"}),
        ("cpu", {"tag", "arch", "cpu"}),
    ],
)
def test_a_tag_depends_on_the_name_and_on_its_scopes_fields_alone(scope, fields):
    tag = tag_for("team/app", KEY, scope)
    assert tag != tag_for("other/app", KEY, scope)
    assert {f for f in KEY if tag_for("team/app", KEY | {f: "other"}, scope) != tag} == fields


@pytest.mark.parametrize("word", ["", "É +/:@" * 60, "x" * 300, "-._"])
def test_any_key_gives_a_valid_tag(word):
    tag = tag_for(word, dict.fromkeys(KEY, word))
    assert parse_reference(f"caches:{tag}") == ("caches", tag)


@pytest.mark.parametrize("text", ["", "https://host/c", "host/Caches", "c@sha256:12", "a b", "c:"])
def test_what_is_no_reference_is_refused(text):
    with pytest.raises(UsageError, match="not the name of an image"):
        parse_reference(text)


@pytest.mark.parametrize(
    ("labels", "arch", "driver", "codes"),
    [
        ({}, 90, "580.10.1", []),
        (LABELS, 90, "580.10.1", ["bake-fits"]),
        (LABELS, 75, "580.10", ["bake-fits"]),
        (LABELS, 90, "", ["bake-fits"]),
        (LABELS, 90, "580.1", ["bake-does-not-fit"]),
        (LABELS, 86, "580.10.1", ["bake-does-not-fit"]),
        ({bake_label.LABEL: '{"format": 2}'}, 90, "", ["bake-unreadable"]),
        ({bake_label.LABEL: "[" * 100_000}, 90, "", ["bake-unreadable"]),
    ],
)
def test_the_label_says_whether_a_bake_fits(labels, arch, driver, codes):
    assert [finding.code for finding in findings_bake.findings(labels, arch, driver)] == codes
