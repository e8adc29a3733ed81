"""Compose's flags, from `cmd/compose` of its source. Those of later versions come from its help."""

from collections.abc import Mapping


def _table(valued: str, switches: str) -> dict[str, bool]:
    """Return whether each flag takes a value, from the names of those that do and do not."""
    return dict.fromkeys(valued.split(), True) | dict.fromkeys(switches.split(), False)


# Each table says whether a flag takes a value.
GLOBAL = _table(
    """-f --file -p --project-name --profile --env-file --project-directory --workdir --ansi
    --progress --parallel --insecure-registry""",
    "--compatibility --all-resources --dry-run --no-ansi --verbose -v --version -h --help",
)
_EVERYWHERE = _table("", "--dry-run -h --help")
_CREATE = _table(
    "--pull --scale",
    "--build --no-build --quiet-pull --force-recreate --no-recreate --remove-orphans -y --yes",
)
_UP = _table(
    "--exit-code-from -t --timeout --attach --no-attach --wait-timeout",
    """-d --detach --no-color --no-log-prefix --no-start --abort-on-container-exit
    --abort-on-container-failure --timestamps --no-deps --always-recreate-deps -V
    --renew-anon-volumes --quiet-build --attach-dependencies --wait -w --watch --menu""",
)
_RUN = _table(
    """-e --env --env-from-file -l --label --name -u --user -w --workdir --entrypoint --cap-add
    --cap-drop -v --volume --volumes -p --publish --pull""",
    """-d --detach --rm -T --no-tty --no-TTY --no-deps --use-aliases -P --service-ports -q --quiet
    --quiet-build --quiet-pull --build --remove-orphans -i --interactive -t --tty""",
)
CREATING: Mapping[str, Mapping[str, bool]] = {
    "up": _EVERYWHERE | _CREATE | _UP,
    "create": _EVERYWHERE | _CREATE,
    "run": _EVERYWHERE | _RUN,
    "scale": _EVERYWHERE | _table("", "--no-deps"),
    "watch": _EVERYWHERE | _table("", "--quiet --prune --no-up"),
}
"""The subcommands that can create a container, with their flags."""
