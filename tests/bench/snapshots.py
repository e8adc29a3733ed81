"""Restored servers, against plain Docker and against warm caches, to their first answer."""

import contextlib
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.folders import empty_store
from tests.bench.timing import PROGRAM, interleaved
from tests.support import current_servers
from tests.support.gpu_images import GPU_FLAGS
from tests.support.images import docker
from tests.support.snapshots import logs
from tests.support.stand_in import helpers_of, wait_for
from warmcontainer.prepare.setup import Setup
from warmcontainer.workload.ports import ports_of

PORT = 8000


@contextlib.contextmanager
def answered(program, server, image, store, body=None):
    """Yield the seconds to a server's first answer, and that answer. It needs no published port."""
    env, started = {**os.environ, "WARMCONTAINER_HOME": str(store)}, time.monotonic()
    flags = [flag for flag in server.flags if flag != "--rm"]
    line = [*program, "-d", *flags, image, *server.command, str(PORT)]
    run = subprocess.Popen(line, env=env, stdout=subprocess.PIPE, text=True)
    container = run.stdout.readline().strip()  # `run` goes on waiting for the restore.
    setup = Setup.load()

    wait_for(lambda: setup.engine.container(container)["State"]["Status"] != "created")

    def await_answer(ports):
        while setup.engine.container(container)["State"]["Running"]:
            try:
                return ports.ask("POST", PORT, server.path, body or server.body, 900)
            except OSError:
                time.sleep(0.02)
        raise AssertionError(logs(container))

    try:
        with ports_of(setup, container) as ports:
            status, answer = await_answer(ports)
            assert status == 200, f"{answer}\n{logs(container)[-3000:]}"
            yield time.monotonic() - started, answer
        assert "starting from the caches" not in logs(container), logs(container)[:900]
    finally:
        docker("rm", "-f", container)
        run.communicate()


def first_answer(*arguments):
    with answered(*arguments) as result:
        return result


def compare(name, server, image, folder, unseen_body, same_answer=str):
    store, restore = empty_store(folder), [*PROGRAM, "run", "--warm-snapshot"]
    line = server.asking(image, Path(tempfile.mkdtemp(dir=folder), "body"))
    env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(first_answer, ["docker", "run"], server, image, store, unseen_body)
        subprocess.run([*PROGRAM, "snapshot", *line], env=env, check=True)
        plain_s, expected = plain.result()
    yield f"{name}_snapshot_plain", plain_s

    def slowest_of(count):
        wait_for(lambda: not helpers_of(store))
        starts = [answered(restore, server, image, store, unseen_body) for _ in range(count)]
        # No copy is removed until all have answered, since that would slow the others.
        with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
            copies = list(pool.map(running.enter_context, starts))
        assert [same_answer(answer) for _, answer in copies] == [same_answer(expected)] * count
        return max(seconds for seconds, _ in copies)

    for key, value in interleaved(
        3, restored=lambda: slowest_of(1), four=lambda: slowest_of(4)
    ).items():
        yield f"{name}_snapshot_{key}", value
    yield f"{name}_snapshot_cached", first_answer([*PROGRAM, "run"], server, image, store)[0]
    # That start has written to the caches, which must not spoil the snapshot.
    yield f"{name}_snapshot_restored_later", slowest_of(1)


def vllm_snapshot(folder):
    server = current_servers.repeatable_vllm(GPU_FLAGS, os.environ["VLLM_MODEL"])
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
