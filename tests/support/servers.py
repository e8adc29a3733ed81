"""A server that compiles at its first request, in an image with no client."""

from tests.support import images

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
