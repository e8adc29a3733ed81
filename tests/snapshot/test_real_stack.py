"""The libraries that vLLM serves with, which hold state that no list of ours would have named."""

import pytest

from tests.support import images
from tests.support.snapshots import READY, ask, logs

pytestmark = pytest.mark.docker_cli

SERVER = """
import concurrent.futures, multiprocessing, multiprocessing.shared_memory, os, threading
import fastapi, grpc, uvicorn, watchfiles, zmq, zmq.asyncio

def engine(is_ready):
    memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1 << 24)
    requests = zmq.Context().socket(zmq.REP)
    requests.bind("ipc:///tmp/engine")
    is_ready.set()
    while requests.recv():
        requests.send_json(len(memory.buf))

if __name__ == "__main__":
    print("starting", flush=True)
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=engine, args=[is_ready := spawn.Event()], daemon=True).start()
    is_ready.wait()
    side = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
    side.add_insecure_port("0.0.0.0:5051")
    side.start()
    threading.Thread(target=lambda: list(watchfiles.watch("/etc")), daemon=True).start()
    app, engines = fastapi.FastAPI(), zmq.asyncio.Context().socket(zmq.REQ)
    engines.connect("ipc:///tmp/engine")

    @app.get("/")
    async def answer():
        await engines.send(b"?")
        return {"size": await engines.recv_json()}

    uvicorn.run(app, host="0.0.0.0", port=8080, loop="uvloop")
"""


def test_it_resumes_and_answers(wc, helper, new_tag, bridge, start, tmp_path):
    packages = ("fastapi", "grpcio", "pyzmq", "uvicorn", "uvloop", "watchfiles")
    base = images.python_image("serving", *packages)
    image = images.derived(base, new_tag(), tmp_path / "image", {"server.py": SERVER})
    line = [bridge, image, "python3", "/server.py"]
    wc("snapshot", *READY, *line)
    container, _ = start(*line)
    assert ask(container) == {"size": 1 << 24} and "starting" not in logs(container)
