"""Find and remove a store's agent, and clear the tickets of containers that are gone."""

import contextlib
import os
import time
from typing import Any

from warmcontainer.errors import EngineError
from warmcontainer.helper import tickets
from warmcontainer.helper.tickets import Ticket
from warmcontainer.planner.keys import digest
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import snapshots
from warmcontainer.store.root import Store

LABEL = "io.warmcontainer.agent"
"""On the agent's container. Its value says what that was made of."""
TICKET_LABEL = "io.warmcontainer.snapshot"
_UNUSED_TICKET_S = 3600


def name_for(store: Store) -> str:
    return f"warmcontainer-agent-{digest(store.root)[:12]}"


def details(setup: Setup) -> dict[str, Any]:
    """Return what the engine knows of the agent's container, or nothing if there is none."""
    return setup.engine.container(name_for(setup.store))


def is_wanted(store: Store) -> bool:
    """Return whether containers wait for an agent as they start."""
    return os.path.exists(bell_path(store))


def bell_path(store: Store) -> str:
    return os.path.join(snapshots.bell_folder(store), "bell")


def remove_container(setup: Setup) -> bool:
    """Let it finish its restores, and remove it. Return whether there was one."""
    if found := details(setup):
        with contextlib.suppress(EngineError):
            setup.engine.stop(found["Id"])
        setup.engine.remove_container(found["Id"])
    return bool(found)


def stop(setup: Setup) -> bool:
    """Remove the agent, so that containers start afresh at once. Return whether there was one."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(bell_path(setup.store))
    return remove_container(setup)


def containers(setup: Setup) -> dict[str, dict[str, Any]]:
    """Return the containers that have a ticket of this store, by the name of each one's journal."""
    tokens, of_files, found = _tokens(setup.store), tickets_of_files(setup.store), {}
    for row in setup.engine.containers(TICKET_LABEL, stopped_too=True) if tokens else ():
        if (token := row["Labels"][TICKET_LABEL]) in tokens:
            found[f"{token}.{row['Id']}" if token in of_files else token] = row
    return found


def tickets_of_files(store: Store) -> dict[str, Ticket]:
    """Return the tickets of generated compose files, by token. Those outlast their containers."""
    folder, tokens = snapshots.tickets_folder(store), _tokens(store)
    found = {token: tickets.read_ticket(folder, token) for token in tokens}
    return {token: ticket for token, ticket in found.items() if ticket and ticket.launch}


def clear_tickets(setup: Setup, if_more_than: int = 0) -> None:
    names, folder = _ticket_files(setup.store), snapshots.tickets_folder(setup.store)
    if len(names) <= if_more_than:
        return
    needed = {*containers(setup), *tickets_of_files(setup.store)}
    for name in (name for name in names if name.rsplit(".", 2)[0] not in needed):
        with contextlib.suppress(OSError):
            # The container of a new one may not have been created yet.
            if time.time() - os.stat(os.path.join(folder, name)).st_mtime > _UNUSED_TICKET_S:
                os.unlink(os.path.join(folder, name))


def _tokens(store: Store) -> set[str]:
    return {name.partition(".")[0] for name in _ticket_files(store)}


def _ticket_files(store: Store) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return os.listdir(snapshots.tickets_folder(store))
    return []
