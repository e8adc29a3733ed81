"""`docker start` of a stopped vLLM, and two servers that take turns on one GPU."""

import json
import os
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.bench import large_model
from tests.bench.against_by_hand import side_by_side
from tests.bench.folders import empty_store
from tests.bench.large_model import NETWORK, PORTS, RESUME, await_answer, first_answer
from tests.bench.timing import PROGRAM, interleaved
from tests.support import current_servers, releases
from tests.support.gpu_images import GPU_FLAGS
from tests.support.images import docker
from tests.support.snapshots import agent_of, logs
from warmcontainer.gpu import detect

TURNS = 50
# Docker before 25 allows io_uring, which c591ac1 cannot dump.
_NO_IO_URING = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [{"names": ["io_uring_setup"], "action": "SCMP_ACT_ERRNO"}],
}


def created(line, store):
    """A container that resumes at each start, and its port."""
    port, env = next(PORTS), {**os.environ, "WARMCONTAINER_HOME": str(store)}
    command = [*PROGRAM, "create", "--warm-snapshot", f"-p127.0.0.1:{port}:8000", *line]
    return subprocess.check_output(command, env=env, text=True).strip(), port


def started(container, port):
    """The seconds from `docker start` to the first answer, and its log probabilities."""
    began = time.monotonic()
    docker("start", container)
    answer = await_answer(container, port)
    taken_s = time.monotonic() - began
    assert "starting from the caches" not in logs(container), logs(container)[-2000:]
    return taken_s, answer


def used_gpu_mib():
    return sum(gpu.used_bytes for gpu in detect.gpu_memory()) >> 20


def idle_agent(store, seconds=10):
    """The share of a core that the agent's processes use, and their memory in MB."""
    pids = docker("top", agent_of(store), "-o", "pid").split()[1:]

    def ticks():
        rows = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
        return sum(int(row[11]) + int(row[12]) for row in rows)

    before = ticks()
    time.sleep(seconds)
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    size_kib = sum(int(size) for text in texts for size in re.findall(r"(?m)^Pss: +(\d+)", text))
    return (ticks() - before) / 100 / seconds, size_kib * 1024 / 1e6


def take_small(folder, released):
    """Take the small model's snapshot with both releases. Return each one's line and store."""
    docker("network", "create", NETWORK, check=False)
    flags = " ".join(GPU_FLAGS[1:]).replace("--network none", f"--network={NETWORK}").split()
    (profile := Path(folder, "seccomp.json")).write_text(json.dumps(_NO_IO_URING))
    theirs, ours = (current_servers.repeatable_vllm(flags, os.environ["VLLM_MODEL"]) for _ in "ab")
    theirs.flags.append(f"--security-opt=seccomp={profile}")
    ours.flags[:] = [flag for flag in ours.flags if not re.search("_IFNAME|_HOST_IP", flag)]

    def take(program, server):
        server.command.remove("--host=127.0.0.1")
        store, image = empty_store(folder), os.environ["VLLM_IMAGE"]
        words = server.asking(image, Path(tempfile.mkdtemp(dir=folder), "body"))
        env = {**os.environ, "WARMCONTAINER_HOME": str(store)}
        subprocess.run([*program, "snapshot", *words], env=env, check=True)
        return [*server.flags, image, *server.command, "8000"], store

    return side_by_side(c591ac1=partial(take, released, theirs), ours=partial(take, PROGRAM, ours))


def vllm_start(folder, released=None, taken=None):
    released = released or releases.program_of("c591ac1")
    taken, answers = taken or take_small(folder, released), set()
    container, port = created(*taken["ours"])
    os.sync()

    def timed(start):
        time.sleep(1.5)  # The agent gets its next driver ready.
        taken_s, answer = start()
        answers.add(tuple(answer))
        docker("kill", container, check=False)
        return taken_s

    starts = {
        "c591ac1_run": partial(
            first_answer, [*released, "run", "--warm-snapshot"], *taken["c591ac1"]
        ),
        "run": partial(first_answer, RESUME, *taken["ours"]),
        "docker_start": partial(started, container, port),
    }
    for name, value in interleaved(5, **{k: partial(timed, v) for k, v in starts.items()}).items():
        yield f"vllm_resumed_by_{name}", value
    docker("rm", container)
    yield "vllm_resumed_different_answers", len(answers) - 1
    yield from zip(("agent_idle_cores", "agent_idle_mb"), idle_agent(taken["ours"][1]), strict=True)


def take_turns(line, store, turns=TURNS):
    """Each has the default KV cache, so the two never fit together."""
    servers, times, answers, left_mib = [created(line, store) for _ in "ab"], [], set(), []
    empty_mib = used_gpu_mib()
    for turn in range(turns):
        container, port = servers[turn % 2]
        taken_s, answer = started(container, port)
        docker("stop", container)
        times.append(taken_s)
        answers.add(tuple(answer))
        left_mib.append(used_gpu_mib() - empty_mib)
        print(f"turn {turn + 1}: {taken_s:.2f} s, {left_mib[-1]} MiB left", flush=True)
    docker("rm", *(container for container, _ in servers))
    yield "vllm_7b_turn", sorted(times)[turns // 2]
    yield "vllm_7b_turns_different_answers", len(answers) - 1
    yield "vllm_7b_turns_mib_left", max(left_mib)


def vllm_7b(folder):
    return large_model.vllm_7b_snapshot(folder, meanwhile=take_turns)


def judge(targets, s):
    if released_s := s.get("vllm_resumed_by_c591ac1_run"):
        for name, least in (("run", 1), ("docker_start", 1.2)):
            ratio = released_s / s[f"vllm_resumed_by_{name}"]
            targets.check(f"vLLM: c591ac1's run / {name}", ratio, at_least=least)
        targets.check("the idle agent's cores", s["agent_idle_cores"], at_most=0.01)
        targets.check("the idle agent's MB", s["agent_idle_mb"], at_most=100)
    for name, most in (
        ("vllm_resumed_different_answers", 0),
        ("vllm_7b_turns_different_answers", 0),
        ("vllm_7b_turns_mib_left", 16),
    ):
        if name in s:
            targets.check(name, s[name], at_most=most)
