"""`uninstall`."""

from typing import Annotated

import typer

from warmcontainer.cli.messages import say
from warmcontainer.errors import UsageError
from warmcontainer.prepare.setup import Setup


def uninstall(
    yes: Annotated[bool, typer.Option("--yes", help="Go ahead. Nothing can be restored.")] = False,
) -> None:
    """Remove your caches and snapshots, the agent, and our helper images and volumes.

    Your config file, your images and containers, and the `snapshot_dir` folder stay.
    """
    from warmcontainer.housekeeping import uninstall as removal

    setup = Setup.load()
    if not yes:
        problem = f"this would remove every cache and snapshot in {setup.store.root}"
        raise UsageError(problem, fix="add --yes")
    for kept in removal.uninstall(setup):
        say.warn(f"left {kept}")
    print("removed warmcontainer's data; `pip uninstall warmcontainer` removes the program")
