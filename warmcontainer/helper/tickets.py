"""What the host tells the agent of a container, and what the agent notes of its starts.

A container knows only its ticket's name. Both files lie in a folder that it cannot reach.
"""

import contextlib
import os
from typing import NamedTuple

from warmcontainer.helper import format, hosts
from warmcontainer.helper.format import Hook, Record
from warmcontainer.helper.protocol import AGENT, Needs

VERSION = 1
TICKETS, NOTES = f"{AGENT}/tickets", f"{AGENT}/notes"
"""Where the agent has these files, and its notes on each snapshot."""


class Ticket(NamedTuple):
    """Lets one container resume the snapshot of its line, also one that is taken again."""

    needs: Needs
    key: dict[str, str]
    tools: str
    hooks: list[Hook]
    attempt: str
    """Names the command that made it. The first starts of all its containers count as one."""
    sources: dict[str, str] = {}  # noqa: RUF012
    """As in `stored.Snapshot`."""
    only_checks: bool = False
    launch: dict[str, str] = {}  # noqa: RUF012
    """If given, it serves each container of which `launch.view` shows this, and not just one."""
    format: int = VERSION

    def fits(self, record: Record) -> bool:
        """The host can change while a container lasts, so the agent looks at that itself."""
        has_same_key = not hosts.other_fields_that_differ(self.key, record.key)
        return has_same_key and (self.tools, self.hooks) == (record.tools, record.after_restore)


class Journal(NamedTuple):
    """The last start of a ticket's container."""

    container: str = ""
    """Its ID. The ticket is of no use to another."""
    start: str = ""
    """Differs for each start."""
    snapshot: str = ""
    has_outcome: bool = False
    why_afresh: str = ""
    steps: dict[str, float] = {}  # noqa: RUF012
    """When each part of the restore ended."""
    crashes: int = 0
    """How many resumes in a row have soon ended in one."""
    launch: dict[str, str] = {}  # noqa: RUF012
    """What a check has seen."""
    format: int = VERSION


def ticket_name(token: str) -> str:
    return f"{token}.ticket.json"


def journal_name(token: str) -> str:
    return f"{token}.journal.json"


def undo_name(token: str) -> str:
    return f"{token}.undo.json"


def read_ticket(folder: str, token: str) -> Ticket | None:
    with contextlib.suppress(OSError, ValueError):
        ticket = format.read(folder, ticket_name(token), Ticket)
        return ticket if ticket.format <= VERSION else None
    return None


def read_journal(folder: str, token: str) -> Journal:
    with contextlib.suppress(OSError, ValueError):
        return format.read(folder, journal_name(token), Journal)
    return Journal()


def remove(folder: str, token: str) -> None:
    for name in (ticket_name(token), journal_name(token), undo_name(token)):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
