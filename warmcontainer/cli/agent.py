"""`agent status` and `agent stop`."""

from typing import Annotated, Any

import typer

from warmcontainer.cli.messages import say
from warmcontainer.cli.tables import AsJson, print_json, print_table
from warmcontainer.helper import tickets
from warmcontainer.housekeeping import agent
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import snapshots

app = typer.Typer(
    help="The container that resumes snapshots, however their containers are started.",
    no_args_is_help=True,
)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show whether the agent runs, and how each of its containers last started."""
    from warmcontainer.snapshot.agent import is_outdated, recipe_of

    setup = Setup.load(dry=True)
    details = agent.details(setup)
    recipe = recipe_of(details)
    record: dict[str, Any] = {
        "container": agent.name_for(setup.store) if details else None,
        "state": details["State"]["Status"] if details else "absent",
        "release": recipe.release if recipe else None,
        "is_outdated": bool(details) and is_outdated(recipe),
        "has_gpus": bool(recipe and recipe.gpus),
        "containers": [_container(setup, *pair) for pair in agent.containers(setup).items()],
    }
    if as_json:
        return print_json(record)
    if not details:
        print("There is no agent. The next start with --warm-snapshot makes one.")
    else:
        outdated = " The next start with --warm-snapshot upgrades it." * record["is_outdated"]
        print(f"The agent {record['container']} is {record['state']}.{outdated}")
    if record["containers"]:
        print_table(
            ("CONTAINER", "STATE", "LAST START"), ([*r.values()] for r in record["containers"])
        )
    return None


def _container(setup: Setup, token: str, row: dict[str, Any]) -> dict[str, str]:
    journal = tickets.read_journal(snapshots.tickets_folder(setup.store), token)
    last = f"afresh, since {journal.why_afresh}" if journal.why_afresh else "resumed"
    if not journal.has_outcome:
        last = "being restored" if journal.start else "not seen"
    return {"name": row["Names"][0].lstrip("/"), "state": row["State"], "last_start": last}


@app.command()
def stop() -> None:
    """Remove the agent. Running containers go on, and later starts are from the caches."""
    print("removed the agent" if agent.stop(Setup.load(dry=True)) else "there is no agent")


@app.command()
def image(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Tag it so, for your registry.")],
) -> None:
    """Build the agent's image for Kubernetes, which `generate k8s --snapshot` needs."""
    from warmcontainer.snapshot import agent_image

    agent_image.build(Setup.load().open(), name, say)
    print(name)
