"""Stands between a client and the engine's socket: as a remote engine, or as one that stops."""

import contextlib
import socket
import threading

from warmcontainer.engine import endpoint
from warmcontainer.engine.client import Engine


def engine_url():
    engine = Engine(endpoint.locate())
    engine.call("GET", "/version")
    return engine.endpoint.url


@contextlib.contextmanager
def engine_proxy(socket_path=None, stop_at=None, while_exporting=None):
    """Yields a DOCKER_HOST: `socket_path`, or a loopback port.

    A request that holds the bytes `stop_at` finds the engine gone, as do all after it.
    `while_exporting` is called before each piece of a container's export is passed on.
    """
    listener = socket.socket(socket.AF_UNIX if socket_path else socket.AF_INET)
    listener.bind(str(socket_path) if socket_path else ("127.0.0.1", 0))
    listener.listen()
    url = f"unix://{socket_path}" if socket_path else f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    real = endpoint.locate()
    stopped = threading.Event()

    def pump(source, target, exporting):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if stop_at and stop_at in data:
                    stopped.set()
                if while_exporting and (exporting.is_set() or b"/export?" in data):
                    exporting.set()
                    while_exporting()
                if stopped.is_set():
                    source.shutdown(socket.SHUT_RDWR)
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def relay(client):
        Engine(real).call("GET", "/version")
        with client, socket.socket(socket.AF_UNIX) as engine:
            engine.connect(real.socket_path)
            exporting = threading.Event()
            replies = threading.Thread(target=pump, args=(engine, client, exporting), daemon=True)
            replies.start()
            pump(client, engine, exporting)
            replies.join()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        yield url
        listener.shutdown(socket.SHUT_RDWR)
