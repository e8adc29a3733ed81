"""The servers that need no `--ready`, one row each, from their own documentation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from warmcontainer.planner import server_command
from warmcontainer.planner.facts import Facts


class Request(NamedTuple):
    """A POST to the server's port."""

    path: str
    body: str


class Row(NamedTuple):
    """One server. An option that does not begin with a dash is a variable. The first given wins."""

    name: str
    command: str
    """A pattern for the start of its command, without the program's folder or `python3 -m`."""
    ready: str
    """The path that answers once it is ready."""
    port: int
    port_options: tuple[str, ...] = ("--port",)
    host_options: tuple[str, ...] = ("--host",)
    unknown_with: tuple[str, ...] = ()
    """With one of these options it may not serve plain HTTP on that port."""
    mark: str = ""
    """For a common command, a word that its image, folder or line must have too."""
    first_request: Request | None = None
    key_options: tuple[str, ...] = ()
    gpu_count_options: tuple[str, ...] = ()
    """With more than one GPU, its processes share memory by CUDA IPC."""
    has_plugin: bool = False
    """Whether helper/vllm_plugin.py takes its KV cache out of a snapshot."""
    sleep_option: str = ""
    """It needs this for the two hooks."""
    before_snapshot: Request | None = None
    after_restore: Request | None = None


_KV_CACHE = '{"tags": ["kv_cache"]}'
ROWS = (
    Row(
        "vLLM",
        r"(vllm|vllm\.entrypoints\.cli\.main) serve\b|vllm\.entrypoints\.openai\.api_server\b"
        r"|vllm-nonroot-entrypoint\.sh",
        "/health",
        8000,
        unknown_with=("--config", "--uds", "--headless", "--grpc", "--ssl-certfile"),
        # It compiles its sampler's kernels for the first one.
        first_request=Request(
            "/v1/completions", '{"prompt": "Hello", "max_tokens": 4, "temperature": 0}'
        ),
        key_options=("--api-key", "VLLM_API_KEY"),
        gpu_count_options=("--tensor-parallel-size", "-tp"),
        has_plugin=True,
    ),
    Row(
        "SGLang",
        r"sglang serve\b|sglang\.launch_server\b",
        "/health",
        30000,
        unknown_with=("--config", "--grpc-mode", "--ssl-certfile"),
        key_options=("--admin-api-key", "--api-key"),
        gpu_count_options=("--tp-size", "--tensor-parallel-size", "--tp"),
        sleep_option="--enable-memory-saver",
        before_snapshot=Request("/release_memory_occupation", _KV_CACHE),
        after_restore=Request("/resume_memory_occupation", _KV_CACHE),
    ),
    Row(
        "TGI",
        r"tgi-entrypoint\.sh|text-generation-launcher\b",
        "/health",
        3000,
        ("--port", "-p", "PORT"),
        ("--hostname",),
        gpu_count_options=("--num-shard", "NUM_SHARD"),
    ),
    Row(
        "TEI",
        r"text-embeddings-router\b|(cuda-all-)?entrypoint\.sh",
        "/health",
        3000,
        ("--port", "-p", "PORT"),
        ("--hostname",),
        mark=r"text-embeddings-(router|inference)(?!.*grpc)",
    ),
    Row("Ollama", r"ollama serve\b", "/api/version", 11434, ("OLLAMA_HOST",), ("OLLAMA_HOST",)),
    Row(
        "llama.cpp",
        r"llama-server\b|tools\.sh --server\b",
        "/health",
        8080,
        ("--port", "LLAMA_ARG_PORT"),
        ("--host", "LLAMA_ARG_HOST"),
        unknown_with=("--ssl-cert-file", "--api-prefix", "LLAMA_ARG_API_PREFIX"),
    ),
    Row(
        "Triton",
        r"tritonserver\b",
        "/v2/health/ready",
        8000,
        ("--http-port",),
        ("--http-address",),
        unknown_with=("--allow-http", "--http-restricted-api"),
    ),
    Row(
        "ComfyUI",
        r"main\.py\b",
        "/system_stats",
        8188,
        host_options=("--listen",),
        unknown_with=("--tls-certfile",),
        mark="comfyui",
    ),
)
_NO_SERVER = ("--help", "-h", "--version")
_REACHED_HOSTS = ("", "0.0.0.0", "::", "[::]", "localhost", "127.0.0.1", "::1", "[::1]")


class KnownServer(NamedTuple):
    """A row, as one container's line has set it up."""

    row: Row
    port: int
    key: str
    gpu_count: int
    is_last: bool
    """Whether a word that is added to the container's command reaches it."""


def find(facts: Facts) -> KnownServer | None:
    """Return the server that a container runs, if we know it and where it will listen."""
    # What follows a server in a script may be the real work, which must not be cut short.
    if not (commands := list(server_command.commands(facts.argv))):
        return None
    command = server_command.without_interpreter(words := commands[-1])
    place = f"{' '.join(words)} {facts.workdir} {facts.container.image}".lower()
    for row in ROWS:
        if re.match(row.command, " ".join(command)) and re.search(row.mark, place):
            is_last = list(facts.argv[-len(words) :]) == words
            return _as_set_up(row, _options(command[1:]) | _variables(facts), is_last)
    return None


def _as_set_up(row: Row, given: dict[str, str], is_last: bool) -> KnownServer | None:
    def value(names: Sequence[str]) -> str:
        return next((given[name] for name in names if name in given), "")

    host, port = value(row.host_options), value(row.port_options)
    if row.host_options == row.port_options:  # One value has both, as [http://]HOST[:PORT].
        address = re.fullmatch(r"(?:http://)?(.*?)(?::(\d+))?/?", host, re.DOTALL)
        host, port = address.groups("") if address else ("", "")
    port, count = port or str(row.port), value(row.gpu_count_options)
    is_reached = any(each in _REACHED_HOSTS for each in host.split(","))
    has_port = bool(re.fullmatch("[0-9]{1,5}", port)) and 0 < int(port) < 1 << 16
    if not (is_reached and has_port) or given.keys() & {*row.unknown_with, *_NO_SERVER}:
        return None
    gpu_count = int(count) if re.fullmatch("[0-9]{1,5}", count) else 1
    return KnownServer(row, int(port), value(row.key_options), gpu_count, is_last)


def _options(words: Sequence[str]) -> dict[str, str]:
    """Return the value of each option. A switch has an empty one."""
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.startswith("-"):
            value = value if equals or following.startswith("-") else following
            found[name.replace("_", "-")] = value
    return found


def _variables(facts: Facts) -> dict[str, str]:
    return {name: value for name, value in facts.env.items() if not name.startswith("-")}
