"""A plug-in that runs inside vLLM, on the image's Python. It imports nothing of ours.

The driver would save every byte of the KV cache, which is nearly all zeros, and it copies slowly.
So the weights and that cache go into the pools of vLLM's sleep mode, whose memory can be given up
while its addresses stay. For the dump, the blocks that are not zeros go to a file. After a restore
every byte is as it was, so the rest of vLLM need not know.

Only warmcontainer's helper can ask for that: see sleepers.py.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

SOCKET_FOLDER = "/var/cache/warmcontainer/.state"
BLOCK_BYTES = 4 << 20
MAX_THREADS = 16
_NON_BLOCKING, _READ_AND_WRITE = 1, 3
_PROPERTIES_BYTES, _LOCATION = 32, slice(8, 16)
"""Of the driver's CUmemAllocationProp."""
_ZERO_PAGE = bytes(4096)


def register() -> None:
    """vLLM calls this in each of its processes."""
    with contextlib.suppress(ImportError, AttributeError):
        base = importlib.import_module("vllm.v1.worker.worker_base").WorkerBase
        set_up = base.__init__

        @functools.wraps(set_up)
        def set_up_with_pools(worker: Any, *arguments: Any, **options: Any) -> None:
            set_up(worker, *arguments, **options)
            with contextlib.suppress(ImportError, AttributeError):
                _use_pools(worker)

        base.__init__ = set_up_with_pools


def _use_pools(worker: Any) -> None:
    """Do what `--enable-sleep-mode` does. That option would give vLLM another compile cache."""
    cumem = importlib.import_module("vllm.device_allocator.cumem")
    config = worker.vllm_config
    # A KV connector hands the cache's memory to other processes.
    if not cumem.cumem_available or config.kv_transfer_config:
        return
    model = config.model_config
    has_pools = model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False)

    def in_pool(tag: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            allocator = cumem.CuMemAllocator.get_instance()
            with contextlib.nullcontext() if has_pools else allocator.use_memory_pool(tag):
                result = method(*arguments, **options)
            if tag == "kv_cache":
                _listen(Pools(cumem))
            return result

        return call

    worker.load_model = in_pool("weights", worker.load_model)
    worker.initialize_from_config = in_pool("kv_cache", worker.initialize_from_config)


def _listen(pools: Pools) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{SOCKET_FOLDER}/sleeper-{os.getpid()}")
    listener.listen()
    threading.Thread(target=_serve, args=(listener, pools), daemon=True).start()


def _serve(listener: socket.socket, pools: Pools) -> None:
    """Answer until the process has been woken."""
    action = b""
    with listener:
        while action != b"wake":
            with listener.accept()[0] as link:
                peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack_from("i", peer)[0]:  # A process outside the container has no PID.
                    continue
                request, (fd,), _, _ = socket.recv_fds(link, 100, 1)
                action, _, room_bytes = request.partition(b" ")
                try:
                    pools.wake(fd) if action == b"wake" else pools.sleep(fd, int(room_bytes))
                    answer = "done"
                except Exception as error:
                    answer = str(error)
                os.close(fd)
                link.sendall(answer.encode())


def _used_parts(buffer: Any, size: int) -> list[slice]:
    """Return the runs of pages that are not zeros. A warm-up uses a little of many KV blocks."""
    find = ctypes.CDLL(None).memmem
    find.restype = c_void_p
    if not find(buffer, c_size_t(size), _ZERO_PAGE, c_size_t(len(_ZERO_PAGE))):
        return [slice(0, size)]
    data, parts = bytes(memoryview(buffer)[:size]), list[slice]()
    for start in range(0, size, len(_ZERO_PAGE)):
        if not data.startswith(_ZERO_PAGE, start):
            joins = bool(parts) and parts[-1].stop == start
            parts.append(
                slice(parts.pop().start if joins else start, min(size, start + len(_ZERO_PAGE)))
            )
    return parts


class Pools:
    """The memory in vLLM's pools. Make this on the thread that uses the GPU."""

    def __init__(self, cumem: Any) -> None:
        self._cumem, self._cuda = cumem, ctypes.CDLL("libcuda.so.1")
        self._context = c_void_p()
        self._call("cuCtxGetCurrent", byref(self._context))
        self._handles: list[tuple[int, ...]] = []
        """Each has a device, a size, an address, and the address of the driver's handle."""
        self._properties: list[bytes] = []
        """What the driver has made each with."""
        self._saved: list[tuple[int, int, int, list[slice]]] = []
        """Of each block that is not zeros: its place in the file, address, size and used parts."""

    def sleep(self, fd: int, room_bytes: int) -> None:
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuCtxSynchronize")
        self._cumem.torch.cuda.empty_cache()  # As vLLM's own sleep does.
        allocations = self._cumem.CuMemAllocator.get_instance().pointer_to_data.values()
        self._handles = [allocation.handle for allocation in allocations]
        zeros, compare = bytes(BLOCK_BYTES), ctypes.CDLL(None).memcmp
        end, lock = 0, threading.Lock()

        def save(block: tuple[int, int], buffer: Any, stream: c_void_p) -> None:
            nonlocal end
            address, size = block
            self._call("cuMemcpyDtoHAsync_v2", buffer, c_uint64(address), c_size_t(size), stream)
            self._call("cuStreamSynchronize", stream)
            if not compare(buffer, zeros, c_size_t(size)):
                return
            parts = _used_parts(buffer, size)
            views = [memoryview(buffer)[part] for part in parts]
            used_bytes = sum(map(len, views))
            with lock:
                place, end = end, end + used_bytes
            if place > room_bytes or os.pwritev(fd, views, place) < used_bytes:
                raise OSError("there is no room for it")
            self._saved.append((place, address, size, parts))

        blocks = [
            (address + offset, min(BLOCK_BYTES, size - offset))
            for _, size, address, *_ in self._handles
            for offset in range(0, size, BLOCK_BYTES)
        ]
        self._on_every_core(save, blocks)
        self._saved.sort()
        self._properties = [self._properties_of(handle) for handle in self._handles]
        for handle in self._handles:
            self._cumem.unmap_and_release(handle)

    def wake(self, fd: int) -> None:
        def load(block: tuple[int, int, int, list[slice]], buffer: Any, stream: c_void_p) -> None:
            place, address, size, parts = block
            views = [memoryview(buffer)[part] for part in parts]
            if (used_bytes := sum(map(len, views))) < size:
                ctypes.memset(buffer, 0, size)
            if os.preadv(fd, views, place) < used_bytes:
                raise OSError("its file is cut short")
            self._call("cuMemcpyHtoDAsync_v2", c_uint64(address), buffer, c_size_t(size), stream)
            self._call("cuStreamSynchronize", stream)

        self._call("cuCtxSetCurrent", self._context)
        for number, handle in enumerate(self._handles):
            self._map_zeros(handle, self._properties[number])
        self._call("cuCtxSynchronize")
        self._on_every_core(load, self._saved)

    def _properties_of(self, handle: tuple[int, ...]) -> bytes:
        found = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        self._call(
            "cuMemGetAllocationPropertiesFromHandle", found, c_uint64.from_address(handle[3])
        )
        return found.raw

    def _map_zeros(self, handle: tuple[int, ...], properties: bytes) -> None:
        """Put new memory at an allocation's addresses.

        vLLM's own call first asks for a kind of memory that most hosts refuse, and slowly.
        """
        size, address = c_size_t(handle[1]), c_uint64(handle[2])
        memory, none = c_uint64.from_address(handle[3]), c_uint64()
        self._call("cuMemCreate", byref(memory), size, properties, none)
        self._call("cuMemMap", address, size, none, memory, none)
        access = properties[_LOCATION] + struct.pack("i", _READ_AND_WRITE)
        self._call("cuMemSetAccess", address, size, access, c_size_t(1))
        self._call("cuMemsetD8_v2", address, 0, size)

    def _on_every_core(self, copy: Callable[[Any, Any, c_void_p], None], blocks: list[Any]) -> None:
        """Call `copy` for each block, with a pinned buffer and a stream that are the thread's."""
        count, waiting = min(MAX_THREADS, len(os.sched_getaffinity(0))), iter(blocks)

        def work(address: int) -> None:
            buffer, stream = (ctypes.c_char * BLOCK_BYTES).from_address(address), c_void_p()
            self._call("cuCtxSetCurrent", self._context)
            self._call("cuStreamCreate", byref(stream), _NON_BLOCKING)
            for block in waiting:
                copy(block, buffer, stream)
            self._call("cuStreamDestroy_v2", stream)

        with self._pinned(count * BLOCK_BYTES) as start, ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(start, start + count * BLOCK_BYTES, BLOCK_BYTES)))

    @contextlib.contextmanager
    def _pinned(self, size_bytes: int) -> Iterator[int]:
        address = c_uint64()
        self._call("cuMemHostAlloc", byref(address), c_size_t(size_bytes), 0)
        try:
            yield address.value
        finally:
            self._call("cuMemFreeHost", address)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            raise OSError(f"the driver's {function} failed with status {status}")
