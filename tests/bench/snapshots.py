"""Restored servers, against plain Docker and against warm caches, to their first answer."""

import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.first_starts import empty_store
from tests.bench.timing import PROGRAM
from tests.support import current_servers
from tests.support.gpu_images import GPU_FLAGS
from tests.support.images import docker
from tests.support.snapshots import logs
from warmcontainer.prepare.setup import Setup
from warmcontainer.workload.ports import ports_of

PORT = 8000


def first_answer(program, server, image, store, body=None):
    """The seconds to a server's first answer, and that answer. It needs no published port."""
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.monotonic()
    flags = [flag for flag in server.flags if flag != "--rm"]
    line = [*program, "-d", *flags, image, *server.command, str(PORT)]
    container = subprocess.check_output(line, env=env, text=True).strip()
    setup = Setup.load()
    try:
        with ports_of(setup, container) as ports:
            while setup.engine.container(container)["State"]["Running"]:
                try:
                    status, answer = ports.ask("POST", PORT, server.path, body or server.body, 900)
                    assert status == 200, f"{answer}\n{logs(container)[-3000:]}"
                    return time.monotonic() - started, answer
                except OSError:
                    time.sleep(0.02)
        raise AssertionError(logs(container))
    finally:
        docker("rm", "-f", container)


def compare(name, server, image, folder, unseen_body, same_answer=str):
    store, restore = empty_store(folder), [*PROGRAM, "run", "--warm-snapshot"]
    line = server.asking(image, Path(tempfile.mkdtemp(dir=folder), "body"))
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(first_answer, ["docker", "run"], server, image, store, unseen_body)
        subprocess.run([*PROGRAM, "snapshot", *line], env=env, check=True)
        plain_s, expected = plain.result()
        yield f"{name}_snapshot_plain", plain_s
        yield f"{name}_snapshot_cached", first_answer([*PROGRAM, "run"], server, image, store)[0]
        restored = [first_answer(restore, server, image, store, unseen_body) for _ in range(3)]
        yield f"{name}_snapshot_restored", statistics.median(s for s, _ in restored)
        four = pool.map(lambda _: first_answer(restore, server, image, store)[0], range(4))
        yield f"{name}_snapshot_four", max(four)
    assert [same_answer(answer) for _, answer in restored] == [same_answer(expected)] * 3


def vllm_snapshot(folder):
    server = current_servers.vllm(GPU_FLAGS, os.environ["VLLM_MODEL"])
    unseen, image = server.body.replace(b"warm", b"cold"), os.environ["VLLM_IMAGE"]
    return compare("vllm", server, image, folder, unseen, current_servers.log_probabilities)


def torch_server_snapshot(folder):
    server = current_servers.torch_server(GPU_FLAGS)
    return compare("torch_server", server, os.environ["VLLM_IMAGE"], folder, b"[1, 2]")


def judge(targets, s):
    for name, plain, cached in (("vllm", 25, 5), ("torch_server", 12, 4)):
        if restored_s := s.get(f"{name}_snapshot_restored"):
            for start, limit in (
                ("plain", {"at_least": plain}),
                ("cached", {"at_least": cached}),
                ("four", {"at_most": 1.5}),
            ):
                ratio = s[f"{name}_snapshot_{start}"] / restored_s
                targets.check(f"{name}: {start} / restored", ratio, **limit)
