"""A server that compiles at its first request, in an image with no client."""

import shlex

from tests.support import images, workloads

PORT = 8080
SERVER = f"""
import http.server, os, signal, sys, time
delay = float(os.environ.get("DELAY", 0))
time.sleep(delay) if delay >= 0 else sys.exit("out of memory")
cache = os.environ.get("TRITON_CACHE_DIR", "/tmp")
def finish(*_):
    if os.environ.get("FAREWELL"):
        open(cache + "/farewell", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, finish)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, status=200):
        self.send_response(404 if self.path == "/missing" else status)
        self.end_headers()
    def do_POST(self):
        name = self.rfile.read(int(self.headers["Content-Length"])).decode().strip("[]")
        if not name:
            return self.do_GET()
        print("hit" if os.path.exists(f"{{cache}}/{{name}}") else "compiled", flush=True)
        open(f"{{cache}}/{{name}}", "a").close()
        self.do_GET()
server = http.server.HTTPServer(("127.0.0.1", {PORT}), Handler)
print("listening since", time.time(), flush=True)
open("/tmp/up", "w").close()
server.serve_forever()
"""


def server_image(tag, folder):
    base = images.python_image("python")
    return images.derived(base, tag, folder, {"server.py": SERVER}, 'CMD ["python3", "/server.py"]')


def jax_server(layers):
    """Our options and the command for a real server, which compiles at its first request."""
    step = workloads.JAX_TRAINING_STEP.format(layers=layers)
    options = [f"--ready=tcp:{PORT}", f"--request=http://localhost:{PORT}/"]
    return options, ["python3", "-c", workloads.SERVED.format(port=PORT, step=step)]


def check_jax_server(wc, flags, image, baked):
    """It misses, is warm after `warm`, and its baked image's step misses nothing under Docker."""
    options, command = jax_server(2)
    line = [*options, *flags, image, *command]
    assert "miss: the jax cache" in wc("verify", *line, status=1).stdout
    wc("cache", "rm", image)
    wc("warm", *line)
    wc("verify", *line)
    warm_up = ["--include-private", "--warm-up", shlex.join(command)]
    wc("bake", "--tag", baked, *warm_up, *options, *flags, image)
    step = "import sys; sys.stderr = sys.stdout" + workloads.JAX_TRAINING_STEP.format(layers=2)
    logged = ["run", *flags, "--env=JAX_LOG_COMPILES=1"]
    hits = [
        "Persistent compilation cache hit for 'jit_loss'"
        in images.docker(*logged, each, "python3", "-c", step)
        for each in (image, baked)
    ]
    assert hits == [False, True]
