"""The lines of the servers' own documentation resume, with only their first word changed."""

import json
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support import documented_lines, images, models, tools
from tests.support.documented_lines import LINES
from tests.support.images import docker
from tests.support.snapshots import logs
from tests.support.stand_in import wait_for

pytestmark = [pytest.mark.docker_cli, pytest.mark.timeout(900)]

MOCK_HUB = """
import hashlib, http.server, pathlib
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_HEAD(self):
        path = pathlib.Path("/files", *self.path.partition("/resolve/")[2].split("/")[1:])
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if data else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        if not data:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data
    def do_GET(self):
        self.wfile.write(self.do_HEAD())
http.server.ThreadingHTTPServer(("", 80), Handler).serve_forever()
"""
ENCODER_SERVER = f"""
import contextlib, fastapi, huggingface_hub.errors, numpy, onnxruntime, tokenizers, uvicorn
def fetch(name):
    return huggingface_hub.hf_hub_download({models.ENCODER!r}, name)
with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
    fetch("adapter_config.json")
tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
session = onnxruntime.InferenceSession(fetch("onnx/model_quantized.onnx"))
app = fastapi.FastAPI()
@app.post("/embed")
def embed(body: dict):
    fetch("tokenizer.json")
    ids = numpy.array([tokenizer.encode(body["text"]).ids])
    given = dict(input_ids=ids, attention_mask=(ids > 0).astype("int64"), token_type_ids=0 * ids)
    return session.run(None, given)[0][0, 0, :8].tolist()
print("afresh", flush=True)
uvicorn.run(app, host="0.0.0.0", port=8000)
"""


def post(container, port, path, body):
    url, kind = f"http://{docker('port', container, str(port))}{path}", "application/json"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": kind})

    def ask():
        assert docker("inspect", "-f", "{{.State.Running}}", container) == "true", logs(container)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
        except urllib.error.HTTPError as error:
            assert error.code == 503, logs(container)[-999:]
        except OSError:
            return None

    return json.loads(wait_for(ask, 120))


def conda_server(package, program, tag, folder, *changes):
    """An image that runs a program of conda-forge, and the flag that mounts that."""
    prefix = tools.conda_environment(f"{package}=*=cpu*")
    images.add_busybox(folder)
    images.add_shared_libraries(folder, "/bin/sh")
    system = images.add_driver_needs(folder)
    for name in ("libresolv.so.2", "libutil.so.1"):
        images.write_files(folder, {f"{system}/{name}": Path("/", system, name)})
    entrypoint = f'ENTRYPOINT ["/opt/conda/bin/{program}"]'
    images.import_folder(folder, tag, "ENV PATH=/bin", entrypoint, *changes)
    return f"-v{prefix}:/opt/conda:ro"


@pytest.mark.parametrize("name", [n for n, line in LINES.items() if not line.needs_sys_resource])
def test_a_line_resumes(wc, helper, bridge, tmp_path, name):
    """`make test-host` has the others."""
    image = images.python_image("python")
    documented_lines.check(wc, LINES[name], image, "/bin/python3", tmp_path, [bridge])


def test_llama_cpp(wc, helper, new_tag, bridge, start, tmp_path):
    conda = conda_server("llama.cpp", "llama-server", image := new_tag(), tmp_path / "image")
    images.write_files(tmp_path, {"models/a.gguf": models.gguf(1)})
    line = [bridge, conda, f"-v{tmp_path}/models:/models", "-p127.0.0.1::8000", image]
    line += ["-m", "/models/a.gguf", "--port", "8000", "--host", "0.0.0.0"]
    question = (8000, "/completion", {"prompt": "warm", "n_predict": 12, "temperature": 0})
    wc("snapshot", *line)

    images.write_files(tmp_path, {"models/b.gguf": models.gguf(2)})
    restored, said = start(*line)
    answer = post(restored, *question)["content"]
    assert "resumed in" in said and answer == post(docker("run", "-d", *line), *question)["content"]
    images.write_files(tmp_path, {"models/a.gguf": models.gguf(2)})
    afresh, said = start(*line)
    assert "/models/a.gguf has changed" in said and post(afresh, *question)["content"] != answer


def test_ollama_with_a_loaded_model(wc, helper, new_tag, bridge, start, tmp_path):
    changes = ('CMD ["serve"]', "ENV OLLAMA_HOST=0.0.0.0:11434")
    conda = conda_server("ollama", "ollama", image := new_tag(), tmp_path / "image", *changes)
    images.write_files(tmp_path, {"home/a.gguf": models.gguf(1), "home/Modelfile": "FROM ./a.gguf"})
    line = [bridge, conda, f"-v{tmp_path}/home:/root/.ollama", "-p127.0.0.1::11434", image]
    body = {"model": "tiny", "prompt": "warm", "raw": True, "stream": False}
    body["options"] = {"num_predict": 12, "temperature": 0}
    fresh = docker("run", "-d", *line)
    create = ("/opt/conda/bin/ollama", "create", "tiny", "-f", "/root/.ollama/Modelfile")
    wait_for(lambda: "Listening on" in logs(fresh))
    docker("exec", fresh, *create)
    wanted = post(fresh, 11434, "/api/generate", body)["response"]
    docker("rm", "-f", fresh)
    (tmp_path / "body").write_text(json.dumps(body))
    wc("snapshot", f"--request=http://localhost:11434/api/generate @{tmp_path}/body", *line)

    restored, said = start(*line)
    assert "resumed in" in said and " runner " in docker("top", restored)
    assert post(restored, 11434, "/api/generate", body)["response"] == wanted != ""


def test_a_hugging_face_model_behind_uvicorn(wc, helper, new_tag, bridge, start, tmp_path):
    packages = ("fastapi", "huggingface_hub", "onnxruntime", "tokenizers==0.22.1", "uvicorn")
    base = images.python_image("encoder", *packages)
    image = images.derived(base, new_tag(), tmp_path / "image", {"server.py": ENCODER_SERVER})
    files = f"-v{models.encoder_folder()}:/files:ro"
    hub = docker("run", "-d", bridge, "--network-alias=hub", files, base, "python3", "-c", MOCK_HUB)
    wait_for(lambda: ":80 " in docker("exec", hub, "netstat", "-ltn"))
    line = [bridge, f"-v{tmp_path}/hf:/root/.cache/huggingface", "-eHF_ENDPOINT=http://hub"]
    line += [
        "-eHF_TOKEN=hf_test",
        "--ipc=host",
        "-p127.0.0.1::8000",
        image,
        "python3",
        "/server.py",
    ]
    question = (8000, "/embed", {"text": "A warm cache"})
    said = wc("snapshot", "--ready=tcp:8000", *line).stderr
    assert "port 80. Each copy finds that connection closed" in said

    wanted = post(docker("run", "-d", *line), *question)
    images.write_files(tmp_path / "hf/hub", {"models--other/blobs/1": "x", ".locks/other/1": ""})
    restored, said = start(*line)
    assert post(restored, *question) == wanted and "afresh" not in logs(restored), said
    (main,) = tmp_path.glob("hf/hub/models--Xenova*/refs/main")
    main.write_text("d" * 40)
    assert "refs/main has changed" in start(*line)[1]
