"""Make images from finished layers, by `docker load`.

A build would run the base's ONBUILD lines, drop them, and stamp the layer with the time of day.
"""

import contextlib
import copy
import gzip
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from warmcontainer.binary import tar
from warmcontainer.binary.tar import FILE, Member, Reader, chunks_of
from warmcontainer.engine import sdk
from warmcontainer.engine.client import Engine
from warmcontainer.errors import EngineError, Refused
from warmcontainer.planner.bake_label import MADE_BY
from warmcontainer.planner.facts import Image
from warmcontainer.prepare.setup import Setup
from warmcontainer.transfer.cache_image import parse_reference
from warmcontainer.transfer.layer_writer import Layer

Config = dict[str, Any]

# These name the saved image, and an engine that found them would load that instead of ours.
_LISTINGS = ("manifest.json", "index.json", "oci-layout", "repositories")
_MAX_CONFIG_BYTES = 8 << 20
_LATEST_S = 2**32
_GZIP_LEVEL = 4
_LOAD_ATTEMPTS = 5


def load_new(
    setup: Setup, reference: str, layers: Sequence[Layer], labels: Mapping[str, str]
) -> None:
    """Load an image that has only these layers."""
    newest = datetime.fromtimestamp(min(max(x.newest_s for x in layers), _LATEST_S), timezone.utc)
    config = {
        "architecture": setup.engine.version().get("Arch", ""),
        "os": "linux",
        "created": newest.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "config": {"Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": []},
        "history": [],
    }
    layers = [_as_pushed(setup, layer) for layer in layers]

    def load() -> None:
        archive = _image(config, [], layers, reference, "warmcontainer cache push")
        _load(setup.engine, reference, archive)

    _retry_layer_races(load)


def load_on_top(
    setup: Setup, reference: str, base: Image, layer: Layer, change: Callable[[Config], Config]
) -> None:
    """Load the base image with one more layer. `change` gets its container configuration.

    The whole base passes through, from `save` to `load`: only that gives its exact configuration,
    and only some engines accept an archive that leaves out the layers they have.
    """
    layer = _as_pushed(setup, layer)

    def stream(saved: Reader) -> Iterator[bytes]:
        """Yield the saved archive without its listings, and then our layer and configuration."""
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
        yield from _image(config, listing["Layers"] or [], [layer], reference, MADE_BY)

    def load() -> None:
        with setup.engine.save_image(base) as reply:
            if reply.status != 200:
                raise Refused(f"was refused: {reply.body.read(500).decode(errors='replace')}")
            _load(setup.engine, reference, stream(Reader(chunks_of(reply.body))))

    try:
        _retry_layer_races(load)
    except Refused as error:
        raise EngineError(
            f"the engine's copy of the base image {str(error).strip()}",
            fix="the engine lacks some of its layers: remove the image and pull it again"
            if re.search("not found|no suitable export|does not provide", str(error))
            else "check that the engine is running and has free space, then try again",
        ) from error


def _retry_layer_races(load: Callable[[], None]) -> None:
    """Load again if another image's removal takes a layer from under the load."""
    for attempt in range(1, _LOAD_ATTEMPTS + 1):
        try:
            load()
            return
        except EngineError as error:
            if not sdk.is_layer_race(error.problem) or attempt == _LOAD_ATTEMPTS:
                raise


def _as_pushed(setup: Setup, layer: Layer) -> Layer:
    """Return the layer compressed, where the engine would not do that.

    Its digest stays the tar's.
    """
    if not setup.engine.info(setup.store).pushes_as_loaded:
        return layer
    if not os.path.exists(path := f"{layer.path}.gz"):
        with (
            open(layer.path, "rb") as plain,
            open(path, "wb") as file,
            gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed,
        ):
            shutil.copyfileobj(plain, packed)
    return layer._replace(path=path, size_bytes=os.path.getsize(path))


def _image(
    config: Config, below: Sequence[str], layers: Sequence[Layer], reference: str, made_by: str
) -> Iterator[bytes]:
    """Yield the new layers, the configuration, and the listing that ends an image archive."""
    names = list(below)
    config = copy.deepcopy(config)  # The caller may load it again.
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
        yield tar.padding(layer.size_bytes)
    text = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    config_name = f"{hashlib.sha256(text).hexdigest()}.json"
    listing = [{"Config": config_name, "RepoTags": [reference], "Layers": names}]
    yield tar.small_file(config_name, text)
    yield tar.small_file("manifest.json", json.dumps(listing).encode())
    yield tar.END


def _load(engine: Engine, reference: str, archive: Iterator[bytes]) -> None:
    """Send an image archive to the engine. A load that fails leaves the name as it was."""
    before = engine.image(reference)
    with sdk.explained(), contextlib.closing(sdk.connect(engine.endpoint)) as client:
        # A large image keeps the engine silent for as long as it takes to unpack.
        client.api.timeout = None  # type: ignore[assignment]
        # An empty chunk would end the upload.
        chunks = filter(None, archive)
        for event in client.api.load_image(chunks, quiet=True):  # type: ignore[no-untyped-call]
            problem = sdk.problem_in(event)
            # The containerd store names an image before it unpacks it, and calls that a success.
            if "Error unpacking image" in (said := event.get("stream", "")):
                problem = said.strip()
                engine.call("DELETE", f"/images/{reference}", timeout_s=300)
                if before:
                    engine.tag_image(before.id, *parse_reference(reference))
            if problem:
                raise EngineError(
                    f"the container engine could not load the image: {problem}",
                    fix="correct what it names, or see the engine's log",
                )
