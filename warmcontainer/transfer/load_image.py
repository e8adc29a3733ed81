"""Make images from finished layers, by `docker load`.

A build would run the base's ONBUILD lines, drop them, and stamp the layer with the time of day.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from warmcontainer.binary import tar
from warmcontainer.binary.tar import FILE, Member, Reader, chunks_of
from warmcontainer.engine import sdk
from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, Refused
from warmcontainer.transfer.layer_writer import Layer

Config = dict[str, Any]

# These name the saved image, and an engine that found them would load that instead of ours.
_LISTINGS = ("manifest.json", "index.json", "oci-layout", "repositories")
_MAX_CONFIG_BYTES = 8 << 20
_LATEST_S = 2**32


def load_new(
    engine: Engine, reference: str, layers: Sequence[Layer], labels: Mapping[str, str]
) -> None:
    """An image FROM scratch."""
    newest = datetime.fromtimestamp(min(max(x.newest_s for x in layers), _LATEST_S), timezone.utc)
    config = {
        "architecture": engine.version().get("Arch", ""),
        "os": "linux",
        "created": newest.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "config": {"Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": []},
        "history": [],
    }
    _load(engine, _image(config, [], layers, reference, "warmcontainer cache push"))


def load_on_top(
    engine: Engine, reference: str, base_id: str, layer: Layer, change: Callable[[Config], Config]
) -> None:
    """The base image with one more layer. `change` gets its container configuration.

    The whole base passes through, from `save` to `load`: only that gives its exact configuration,
    and only some engines accept an archive that leaves out the layers they have.
    """

    def stream(saved: Reader) -> Iterator[bytes]:
        documents: dict[str, bytes] = {}
        for member in saved:
            content: Iterator[bytes] = map(bytes, saved.content())
            if member.kind == FILE and member.size_bytes <= _MAX_CONFIG_BYTES:
                data = b"".join(content)
                content = iter([data])
                if data[:64].lstrip()[:1] in (b"{", b"["):
                    documents[member.path] = data
            if member.path not in _LISTINGS:
                yield tar.header(member)
                yield from content
                yield tar.padding(member.size_bytes)
        try:
            listing = json.loads(documents["manifest.json"])[0]
            config = json.loads(documents[listing["Config"]])
        except (LookupError, ValueError) as error:
            raise Refused("has no configuration") from error
        config["config"] = change(config.get("config") or {})
        yield from _image(config, listing["Layers"] or [], [layer], reference, "warmcontainer bake")

    with engine.save_image(base_id) as reply:
        try:
            if reply.status != 200:
                raise Refused(f"was refused: {reply.body.read(500).decode(errors='replace')}")
            _load(engine, stream(Reader(chunks_of(reply.body))))
        except Refused as error:
            raise EngineError(
                f"the engine's copy of the base image {str(error).strip()}",
                fix="check that the engine is running and has free space, then try again",
            ) from error


def _image(
    config: Config, below: Sequence[str], layers: Sequence[Layer], reference: str, made_by: str
) -> Iterator[bytes]:
    """The new layers, the configuration, and the listing that ends an image archive."""
    names = list(below)
    rootfs = config["rootfs"]
    for layer in layers:
        names.append(f"warmcontainer-{len(names)}.tar")
        # Where there is a history, engines want one line of it for each layer.
        if config.get("history") or not rootfs.get("diff_ids"):
            line = {"created": config.get("created"), "created_by": made_by}
            config["history"] = [*(config.get("history") or ()), line]
        rootfs["diff_ids"] = [*(rootfs.get("diff_ids") or ()), layer.digest]
        yield tar.header(Member(names[-1], layer.size_bytes))
        with open(layer.path, "rb") as file:
            yield from chunks_of(file)
    text = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    config_name = f"{hashlib.sha256(text).hexdigest()}.json"
    listing = [{"Config": config_name, "RepoTags": [reference], "Layers": names}]
    yield tar.small_file(config_name, text)
    yield tar.small_file("manifest.json", json.dumps(listing).encode())
    yield tar.END


def _load(engine: Engine, archive: Iterator[bytes]) -> None:
    """The engine tags the image last, so an interrupted load leaves the old one in place."""
    with sdk.explained(), contextlib.closing(sdk.connect(engine.endpoint)) as client:
        # A large image keeps the engine silent for as long as it takes to unpack.
        client.api.timeout = None  # type: ignore[assignment]
        # An empty chunk would end the upload.
        chunks = filter(None, archive)
        for event in client.api.load_image(chunks, quiet=True):  # type: ignore[no-untyped-call]
            if problem := sdk.problem_in(event):
                raise EngineError(
                    f"the container engine could not load the image: {problem}",
                    fix="correct what it names, or see the engine's log",
                )
