import json

import pytest
import typer

from warmcontainer.arguments.run_args import Flag
from warmcontainer.cli.app import app
from warmcontainer.config import config_files
from warmcontainer.config.settings import RUN_OPTIONS
from warmcontainer.errors import InputError, UsageError
from warmcontainer.store.root import Store

CLEAN = """\
version: 1
name: größe
max_size: 20G
enable: [huggingface]
images:
  team/*:
    warm_up: python broad.py
  team/app:
    warm_up: [python, -c, "print('a b')"]
  team/app:old:
    name: 1.10
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def from_text(content, image="", flags=()):
        path = tmp_path / "named.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("WARMCONTAINER_CONFIG", str(path))
        return config_files.load(Store.locate(), image, flags)

    return from_text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        "---\n" + CLEAN.replace("max_size: 20G", "Max-Size :  20 gb").replace("warm_up", "Warm-Up"),
    ],
    ids=["clean", "bom and crlf", "utf-16", "utf-16 with no mark", "case and spacing"],
)
def test_an_ordinary_file_reads_like_a_clean_one(load, content):
    for _ in ("parsed", "remembered"):
        settings = load(content, "docker.io/team/app:2")
        assert (settings.name, settings.max_size) == ("größe", 20 << 30)
        assert settings.warm_up == """python -c 'print('"'"'a b'"'"')'"""
        assert "huggingface" in [kind.name for kind in settings.selected_kinds()]


def test_the_closest_image_section_wins(load):
    assert load(CLEAN, "team/other").warm_up == "python broad.py"
    assert load(CLEAN, "team/app:old").name == "1.10"
    assert load(CLEAN, "other").warm_up == ""


def test_flags_beat_the_environment_beats_the_project_beats_the_user(wc, tmp_path, monkeypatch):
    own = tmp_path / "config/warmcontainer/warmcontainer.yaml"
    own.parent.mkdir(parents=True)
    own.write_text("jobs: 1\nquiet: yes\nprecompile: no\n")
    (tmp_path / "warmcontainer.yaml").write_text("jobs: 2\nquiet: no\n")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.setenv("WARMCONTAINER_JOBS", "3")
    shown = json.loads(wc("config", "--json").stdout)["settings"]
    assert shown["jobs"] == {"value": 3, "source": "WARMCONTAINER_JOBS"}
    assert shown["quiet"] == {"value": False, "source": str(tmp_path / "warmcontainer.yaml")}
    assert shown["precompile"] == {"value": False, "source": str(own)}
    assert shown["strict"] == {"value": False, "source": "default"}
    assert config_files.load(Store.locate(), "", [Flag("--warm-jobs", "4")]).jobs == 4


BOMB = "x-0: &a0 [x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("quiet: true\nimages:\n  a:\n    warmup: x\n", "line 4: unknown key 'warmup'.*'warm_up'"),
        ("images: {a: {max_size: 1G}}", "move it to the top level"),
        ("jobs: many", "line 1: jobs: 'many' is not a whole number"),
        ("jobs: 1\njobs: 2", "line 2: 'jobs' is given twice"),
        ("warm_up: echo 'open", "unclosed quote"),
        ("new_key: 1\nversion: 2", "upgrade warmcontainer"),
        ("kinds: {../up: {variable: A}}", "cannot name a folder"),
        ("kinds: {home: {variable: HF_HOME}}", "access tokens"),
        ("- a", "expected `key: value`"),
        ("a:\n\tb: 1", "line 2: not valid YAML"),
        ("\x1b[32mjobs\x1b[0m: 1", "colour codes"),
        (b"name: \xe9", "save the file as UTF-8"),
        ("a: " + "[" * 100_000, "nested deeper"),
        ("a: &loop [*loop]", "nested deeper"),
        (BOMB, "expands to more"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_explained(load, content, said):
    with pytest.raises(InputError, match=said):
        load(content)


def test_an_unknown_kind_names_the_nearest(load):
    with pytest.raises(UsageError, match="did you mean 'triton'"):
        load("disable: tritno").selected_kinds()


def test_help_and_completion_offer_exactly_the_options_that_run_takes(wc):
    declared = typer.main.get_command(app).commands["run"].params
    assert {name for p in declared for name in (*p.opts, *p.secondary_opts)} == set(RUN_OPTIONS)
    assert "--warm-up COMMAND" in wc("run", "--rm", "--help").stdout
    typed = {"COMP_WORDS": "warmcontainer run --rm --warm-dr", "COMP_CWORD": "3"}
    completed = wc(env={"_WARMCONTAINER_COMPLETE": "complete_bash", **typed})
    assert completed.stdout.split() == ["--warm-dry-run"]
