"""The manual says what the code does."""

import json
import re

import pytest

from tests.bench import chart
from tests.support.images import REPO
from warmcontainer.config.schema import read_document
from warmcontainer.config.settings import RUN_OPTIONS, SETTINGS
from warmcontainer.planner.kinds import KINDS

PAGES = [*sorted(REPO.glob("*.md")), *sorted(REPO.glob("docs/*.md"))]


def page(name):
    return (REPO / "docs" / name).read_text()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        text = (path.parent / (name or path.name)).read_text() if anchor else ""
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert (path.parent / name).exists()
        assert not anchor or anchor in headings, anchor


def test_every_kind_setting_and_option_is_in_the_reference():
    for kind in KINDS:
        assert re.search(rf"\| `{kind.name}` \|.*{kind.variable}", page("how-it-works.md"))
    for key, setting in SETTINGS.items():
        (row,) = re.findall(rf"(?m)^\| `{key}` .*", page("config.md"))
        assert row.endswith("| yes |") != setting.harmless
    assert {o for o in RUN_OPTIONS if o not in page("commands.md")} <= {"--warm-precompile"}


def test_the_example_config_is_valid():
    (example,) = re.findall(r"```yaml\n(.*?)```", page("config.md"), re.DOTALL)
    assert read_document(example.encode(), "example")["max_size"] == 100 << 30


def test_the_chart_is_drawn_from_the_benchmarks_data():
    assert chart.CHART.read_text() == chart.draw(json.loads(chart.DATA.read_text()))
