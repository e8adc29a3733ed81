"""The container in which an image's own Python compiles bytecode, without the user's mounts."""

import json
import os
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from warmcontainer.engine.scratch import Scratch, create_helper
from warmcontainer.errors import WorkloadFailed
from warmcontainer.prepare.setup import Setup
from warmcontainer.store import bytecode_part, merge
from warmcontainer.system import resources, tree
from warmcontainer.system.small_files import write_atomically
from warmcontainer.text.templates import Templates

_WORK = "/warmcontainer-work"
_MAX_NAMES_BYTES = 64 << 20


class Job(NamedTuple):
    """What templates/bytecode.py is to do."""

    task: Literal["match", "paths", "all"]
    """Name the entries of the image's files, or compile `paths`, or all that lack a .pyc file."""
    paths: Sequence[str] = ()
    sizes: Collection[int] = ()
    """For `match`: only a source of one of these sizes can have an entry."""


class Compiler(NamedTuple):
    """A container that does one job each time that it is started."""

    container: str
    scratch_path: str
    is_in_background: bool
    """Whether it runs beside the user's container, and so holds back."""

    @classmethod
    def create(
        cls,
        setup: Setup,
        space: Scratch,
        image_id: str,
        interpreter: str,
        *,
        is_in_background: bool = False,
        has_search_path: bool = False,
    ) -> "Compiler":
        """Create the container. Only the task `all` needs the image's own search path."""
        info = setup.engine.info(setup.store)
        with tree.folder(space.path, "job/entries", create=True):
            source = f"{space.path}/job"
        host_config: dict[str, object] = {
            "Mounts": [{"Type": "bind", "Source": source, "Target": _WORK}],
            "SecurityOpt": ["label=disable"] if info.selinux else [],
        }
        if is_in_background and not info.rootless:
            host_config["CpuShares"] = 2
        options = ["-B"] if has_search_path else ["-B", "-S"]
        config = {
            "Entrypoint": [interpreter, *options, "-c", Templates().read("bytecode.py"), _WORK],
            "User": "0:0",
            "WorkingDir": "" if has_search_path else "/",
            "Env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "Healthcheck": {"Test": ["NONE"]},
        }
        container = create_helper(setup.engine, space, image_id, config, host_config)
        return cls(container, space.path, is_in_background)

    def run(self, setup: Setup, job: Job, known: Collection[str], data_path: str) -> list[str]:
        """Do a job, and move its entries to `data_path`. The `known` ones are not compiled again.

        Return the name of the entry of each module that the job covers. Raises WorkloadFailed.
        """
        cores = setup.settings.jobs or resources.usable_cores()
        request = {
            "task": job.task,
            "paths": list(job.paths),
            "sizes": list(job.sizes),
            "known": list(known),
            "hook": bytecode_part.hook_files()["hook.py"].decode(),
            "processes": max(1, min(4, cores // 2)) if self.is_in_background else cores,
            "niceness": 19 if self.is_in_background else 0,
        }
        with tree.folder(self.scratch_path, "job") as fd:
            path = os.path.join(self.scratch_path, "job.json")
            write_atomically(path, json.dumps(request).encode(), 0o644)
            tree.move_in(path, fd, "job.json")
            self._start_and_wait(setup)
            with tree.folder(fd, "entries") as entries_fd, tree.folder(data_path) as data_fd:
                merge.move_entries(entries_fd, data_fd)
            with tree.open_file(fd, "names") as file:
                return file.read(_MAX_NAMES_BYTES).decode(errors="replace").split()

    def _start_and_wait(self, setup: Setup) -> None:
        engine = setup.engine
        engine.call("POST", f"/containers/{self.container}/start", timeout_s=None)
        if (status := engine.wait(self.container, setup.settings.timeout or None)) != 0:
            said = b"".join(line[8:] for line in engine.logs(self.container))
            last_line = "".join(said.decode(errors="replace").splitlines()[-1:])
            raise WorkloadFailed(f"exited with status {status}: {last_line}", status or 1)
