"""`warmcontainer snapshot`: prepare a line's caches, and take its snapshot."""

from warmcontainer.launch.before_start import ready_to_start
from warmcontainer.snapshot.line import Line
from warmcontainer.snapshot.take import refuse_early, take
from warmcontainer.store.cache_folder import FILLS
from warmcontainer.store.snapshots import Snapshot
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.warm_up import cli_runner


def take_snapshot(line: Line, say: Reporter) -> Snapshot:
    """Prepare the line's caches, and take its snapshot. Raises NoSnapshot."""
    refuse_early(line)
    with ready_to_start(line.planned, cli_runner(line.args), say, detached=False) as ready:
        ready.planned.cache.log(FILLS)
        return take(line._replace(planned=ready.planned), say)
