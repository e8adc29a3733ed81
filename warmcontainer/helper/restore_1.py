"""What a restore must make up for in a snapshot of version 1."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmcontainer.helper import images, linux, sockets

_DEVICE_BYTES = 16


def confine(folder: str, label: str) -> None:
    """Have CRIU see images in which each thread has this AppArmor label. Version 1 has none."""
    for path in Path(folder).glob("core-*.img"):
        changed = Path("/tmp", path.name)
        changed.write_bytes(images.with_profile(path.read_bytes(), label.rpartition(" (")[0]))
        linux.mount_over(str(changed), str(path))


@contextlib.contextmanager
def on_loopback_only(pids: Iterable[int]) -> Iterator[None]:
    """Have stopped processes refuse other hosts during the block. Version 1 lists no ports."""
    level, option = socket.SOL_SOCKET, socket.SO_BINDTODEVICE
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(sockets.copy_of(pid, fd))
            for pid in pids
            for fd, each in sockets.all_of(pid)
            if each.family in sockets.INTERNET and sockets.is_listening(each)
        ]
        # Processes can share a socket, so every device is read before any is changed.
        devices = [each.getsockopt(level, option, _DEVICE_BYTES) for each in listeners]
        for each in listeners:
            each.setsockopt(level, option, b"lo")
            while sockets.queue_of(each)[0]:  # These would be served before the hooks.
                each.accept()[0].close()
        yield
        for each, device in zip(listeners, devices, strict=True):
            each.setsockopt(level, option, device)
