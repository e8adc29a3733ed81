"""Compile one module on several cores, and file it where a plain look-up finds it.

The driver appends the option to the entry's key, and names an entry by its key's FNV-1a hash.
NVIDIA documents neither, so each driver must first show that it behaves so.
"""

import contextlib
import os
import threading

from warmcontainer.binary import elf
from warmcontainer.binary.region import FormatError, Region
from warmcontainer.engine.scratch import scratch
from warmcontainer.errors import WarmcontainerError
from warmcontainer.planner.facts import Machine
from warmcontainer.precompile.budget import Start
from warmcontainer.precompile.host_pool import JobResult, Pool
from warmcontainer.precompile.schedule import Job
from warmcontainer.store import driver_cache
from warmcontainer.store.driver_cache import ENTRY_HEADER
from warmcontainer.store.root import Store
from warmcontainer.system import locks, tree

_FNV_INVERSE = pow(0x100000001B3, -1, 1 << 64)
_PROBE_THREADS = 4
_PROBE = ".version 6.0\n.target sm_50\n.address_size 64\n" + "".join(
    f""".visible .entry probe{n}(.param .u64 place) {{
  .reg .u64 %at; .reg .f32 %x, %y; .reg .pred %more;
  ld.param.u64 %at, [place]; ld.global.f32 %x, [%at];
AGAIN:
  fma.rn.f32 %y, %x, %x, {n}.5; div.rn.f32 %x, %y, %x; sqrt.rn.f32 %x, %x;
  setp.gt.f32 %more, %x, {n + 2}.0; @%more bra AGAIN;
  st.global.f32 [%at], %x; ret;
}}
"""
    for n in range(8)
)


def refile(folder: str, path: str, threads: int) -> str:
    """Give a split compile's entry the plain key. Returns its new path, or raises ValueError."""
    option = b"--split-compile=%d" % threads
    key, cubin, checksum, magic = read_entry(os.path.join(folder, path))
    if not key.endswith(option):
        raise ValueError("its entries do not end their key with the option")
    name = int(path[0] + path[2] + path[4:].zfill(14), 16)
    for byte in reversed(option):  # FNV-1a, backwards.
        name = (name * _FNV_INVERSE % (1 << 64)) ^ byte
    digits = f"{name:016x}"
    plain = f"{digits[0]}/{digits[1]}/{digits[2:]}"
    os.unlink(os.path.join(folder, path))
    os.makedirs(os.path.join(folder, plain[:3]), exist_ok=True)
    with open(os.path.join(folder, plain), "wb") as file:
        header = ENTRY_HEADER.pack(magic, len(key) - len(option), len(cubin), checksum)
        file.writelines([header, key[: -len(option)], cubin])
    return plain


def read_entry(path: str) -> tuple[bytes, bytes, int, int]:
    """Return an entry's key, cubin, checksum and magic number.

    Use it only on our workers' files.
    """
    with open(path, "rb") as file:
        header = driver_cache.EntryHeader.read(file)
        if header is None or header.file_bytes != os.fstat(file.fileno()).st_size:
            raise ValueError("its entries are laid out in an unknown way")
        return file.read(header.key_bytes), file.read(), header.checksum, header.magic


def machine_code(cubin: bytes) -> dict[bytes, bytes]:
    """Return each kernel's code and constants. The notes beside them record the option."""
    return {
        name: section.read(0, section.size, "a kernel")
        for name, section in elf.sections(Region.of_bytes(cubin))
        if name.startswith((b".text.", b".nv.constant"))
    }


def remembered_fault(store: Store, machine: Machine, arch: int) -> str | None:
    """Return why splitting is off for this driver: empty if it works, and None if it is untried."""
    fault = store.recall(f"split-{machine.driver}-{arch}")
    return fault if isinstance(fault, str) else None


class Trial:
    """Tries a new driver beside the first compiles. Only their filing waits for it."""

    def __init__(self, store: Store, machine: Machine, arch: int) -> None:
        self.has_failed = bool(remembered_fault(store, machine, arch))
        self._thread = threading.Thread(target=self._run, args=(store, machine, arch))
        self._has_passed = False
        self._thread.start()

    def must_pass(self) -> None:
        """Wait for the trial, and raise ValueError if the driver failed it."""
        self._thread.join()
        if not self._has_passed:
            raise ValueError("the driver did not pass its trial")

    def _run(self, store: Store, machine: Machine, arch: int) -> None:
        self._has_passed = _works(store, machine, arch)
        self.has_failed = not self._has_passed


def _works(store: Store, machine: Machine, arch: int) -> bool:
    """Return whether splitting works with this driver, trying it if that is not known yet."""
    key = f"split-{machine.driver}-{arch}"
    # A failure of these kinds says nothing of splitting, so it is tried again.
    with (
        contextlib.suppress(OSError, WarmcontainerError),
        locks.holding(f"{store.memo_path(key)}.lock"),
    ):
        if remembered_fault(store, machine, arch) is None:
            with scratch(store) as space:
                pool = Pool(machine, space.path, 0)
                try:
                    _prove(pool, arch, space.path)
                    store.remember(key, "")
                except (ValueError, FormatError) as error:
                    store.remember(key, str(error))
                finally:
                    pool.stop()
    return remembered_fault(store, machine, arch) == ""


def _prove(pool: Pool, arch: int, workspace: str) -> None:
    """Compile a probe both ways. Raise ValueError unless the refiled entry equals the plain one."""
    source = os.path.join(workspace, "probe.ptx")
    with open(source, "w") as file:
        file.write(_PROBE)
    job = Job("probe", arch, source, 0, len(_PROBE), len(_PROBE))

    def finished() -> list[JobResult]:
        outcomes = []
        while pool.running:
            outcomes += pool.collect(1)
        return sorted(outcomes, key=lambda outcome: outcome.start.threads)

    pool.start(Start(job), source)
    pool.start(Start(job, _PROBE_THREADS), source)
    plain, split = finished()
    if plain.error:
        raise OSError(plain.error)
    if split.error:
        raise ValueError(f"it refuses the option: {split.error}")
    plain_path, path = _only_entry(plain), refile(split.folder, _only_entry(split), _PROBE_THREADS)
    wanted, got = read_entry(f"{plain.folder}/{plain_path}"), read_entry(f"{split.folder}/{path}")
    if (path, got[0]) != (plain_path, wanted[0]):
        raise ValueError("a refiled entry differs from a plain one in its name or key")
    if not machine_code(wanted[1]) or machine_code(got[1]) != machine_code(wanted[1]):
        raise ValueError("a split compile gives other machine code")
    with tree.folder(split.folder) as fd:
        driver_cache.rebuild_index(fd, workspace)
    pool.start(Start(job), source, replaying=split.folder)
    if finished()[0].error:
        raise ValueError("it does not find a refiled entry")


def _only_entry(outcome: JobResult) -> str:
    """Return the path of the one entry that a job wrote."""
    with tree.folder(outcome.folder) as fd:
        paths = [entry.path for entry in driver_cache.entries(fd)]
    if len(paths) != 1:
        raise ValueError(f"it stores {len(paths)} entries for one module")
    return paths[0]
