"""Find the pods in Kubernetes manifests, and what each of their containers asks for."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.planner.container import (
    VISIBLE_DEVICES,
    Container,
    UserMount,
    clean_path,
    shows_gpus,
)
from warmcontainer.text.yaml_nodes import expect

Path = tuple[str | int, ...]

_GPU_RESOURCE = re.compile(
    r"nvidia\.com/|amd\.com/(gpu|[cs]px_)|deviceclass\.resource\.kubernetes\.io/[\w.-]*(nvidia|amd)\.com"
)
_READ_ONLY_VOLUMES = {"configMap", "secret", "projected", "downwardAPI", "image"}
LOCAL_VOLUMES = {"emptyDir", "hostPath", *_READ_ONLY_VOLUMES}


class Node(NamedTuple):
    """A mapping in a manifest, whose fields are checked as they are read."""

    values: Mapping[str, Any]
    where: str
    path: Path = ()

    def text(self, key: str) -> str:
        """Return a single value, or nothing."""
        return str(expect(self.values.get(key), str, f"{self.where}: {key}"))

    def words(self, key: str) -> tuple[str, ...]:
        """Return a list of texts, such as a container's `args`."""
        items = expect(self.values.get(key), list, f"{self.where}: {key}")
        return tuple(expect(item, str, f"{self.where}: an item of {key}") for item in items)

    def child(self, *keys: str | int) -> "Node":
        """Return the mapping at a path of keys, or an empty one."""
        if not keys:
            return self
        values = expect(self.values.get(str(keys[0])), dict, f"{self.where}: {keys[0]}")
        return Node(values, self.where, (*self.path, keys[0])).child(*keys[1:])

    def children(self, key: str) -> list["Node"]:
        """Return the mappings of a list."""
        items = expect(self.values.get(key), list, f"{self.where}: {key}")
        return [
            Node(
                expect(item, dict, f"{self.where}: an item of {key}"),
                self.where,
                (*self.path, key, index),
            )
            for index, item in enumerate(items)
        ]


def objects_in(document: Any, source: str, path: Path = ()) -> Iterator[Node]:
    """Yield a document's Kubernetes object, or each one of a `List`."""
    if isinstance(document, dict):
        found = Node(document, source, path)
        if found.text("kind").endswith("List") and "items" in document:
            for item in found.children("items"):
                yield from objects_in(item.values, source, item.path)
        else:
            name = found.child("metadata").text("name")
            yield found._replace(where=f"{source}: {found.text('kind')} {name}".rstrip())


def pods_in(found: Node) -> Iterator[Node]:
    """Yield whatever has the shape of a pod's spec, in a resource of any kind."""
    if found.text("kind") != "CustomResourceDefinition":
        yield from _pods_below(found.values.get("spec"), found.where, (*found.path, "spec"))


def _pods_below(value: Any, where: str, path: Path) -> Iterator[Node]:
    """Yield each mapping at or below `value` that has `containers`."""
    if isinstance(value, dict) and "containers" in value:
        yield Node(value, where, path)
    else:
        for key, item in _items(value):
            yield from _pods_below(item, where, (*path, key))


def _items(value: Any) -> Iterable[tuple[str | int, Any]]:
    """Return the keys or indexes of a mapping or list, with their values."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def gpu_requests(value: Any, path: Path = ()) -> Iterator[Path]:
    """Yield the path of whatever has `resources` with a GPU, even if it is no pod's container."""
    for key, item in _items(value):
        if key == "resources" and _GPU_RESOURCE.search(str(item)):
            yield path
        elif key != "openAPIV3Schema":
            yield from gpu_requests(item, (*path, key))


def asks_for_gpu(
    pod: Node,
    container: Node,
    objects: Iterable[Node],
    env_of_image: Callable[[str], Mapping[str, str] | None],
) -> bool:
    """Return whether a container gets a GPU: by its resources, by a claim, or by its variables."""
    resources = container.child("resources")
    amounts = {**resources.child("requests").values, **resources.child("limits").values}
    env = {
        entry.text("name"): "unknown" if "valueFrom" in entry.values else entry.text("value")
        for entry in container.children("env")
    }
    if "nvidia" in pod.text("runtimeClassName"):
        # An image that cannot be seen is taken to ask, as CUDA's own do.
        below = env_of_image(container.text("image"))
        env = {**({VISIBLE_DEVICES: "all"} if below is None else below), **env}
    return (
        any(_GPU_RESOURCE.match(name) and amount != "0" for name, amount in amounts.items())
        or any(_is_gpu_claim(c.text("name"), pod, objects) for c in resources.children("claims"))
        or shows_gpus(env)
    )


def _is_gpu_claim(name: str, pod: Node, objects: Iterable[Node]) -> bool:
    """Return whether a resource claim is for a GPU. One that is not in the file is taken to be."""
    claims = [claim for claim in pod.children("resourceClaims") if claim.text("name") == name]
    keys = ("resourceClaimName", "resourceClaimTemplateName")
    sources = {part.text(k) for c in claims for part in (c, c.child("source")) for k in keys}
    found = [
        str(other.values.get("spec")).lower()
        for other in objects
        if other.text("kind").startswith("ResourceClaim")
        and other.child("metadata").text("name") in sources
    ]
    return not found or any(re.search("gpu|nvidia", text) for text in found)


def user_of(pod: Node, container: Node) -> str:
    """Return the `runAsUser` of the container, or else of its pod."""
    own, shared = (part.child("securityContext").text("runAsUser") for part in (container, pod))
    return own or shared


def volume_types(pod: Node) -> dict[str, str]:
    """Return the type of each of the pod's volumes, such as `emptyDir`, by name."""
    return {
        volume.text("name"): next((key for key in volume.values if key != "name"), "emptyDir")
        for volume in pod.children("volumes")
    }


def container_of(
    owner: Node, pod: Node, container: Node, objects: Iterable[Node]
) -> tuple[Container, list[str]]:
    """Return what a container asks for, and its `envFrom` sources that are not in `objects`."""
    namespace = owner.child("metadata").text("namespace")
    known = {
        (found.text("kind"), found.child("metadata").text("name")): found
        for found in objects
        if found.child("metadata").text("namespace") == namespace
    }
    env: dict[str, str | None] = {}
    unseen = []
    for source in container.children("envFrom"):
        kind = "Secret" if "secretRef" in source.values else "ConfigMap"
        name = source.child("secretRef" if kind == "Secret" else "configMapRef").text("name")
        if (holder := known.get((kind, name))) is None:
            unseen.append(f"{kind} {name}")
            continue
        for data in (holder.child("data"), holder.child("stringData")):
            # A secret's values must not reach a generated path or a message.
            for key in data.values:
                env[source.text("prefix") + key] = None if kind == "Secret" else data.text(key)
    for entry in container.children("env"):
        value = entry.text("value")
        is_known = "valueFrom" not in entry.values and "$(" not in value.replace("$$", "")
        env[entry.text("name")] = value.replace("$$", "$") if is_known else None
    types = volume_types(pod)
    mounts = [
        UserMount(
            clean_path(mount.text("mountPath")),
            "" if types.get(mount.text("name")) == "emptyDir" else mount.text("name"),
            mount.text("readOnly").lower() == "true"
            or types.get(mount.text("name")) in _READ_ONLY_VOLUMES,
        )
        for mount in container.children("volumeMounts")
    ]
    image, workdir = container.text("image"), container.text("workingDir")
    entrypoint = container.words("command") or None
    asked = Container(
        image,
        user_of(pod, container),
        env,
        tuple(mounts),
        workdir,
        entrypoint,
        container.words("args"),
        asks_for_amd="amd.com" in str(container.child("resources").values),
    )
    return asked, unseen


def label_for(text: str) -> str:
    """Return a valid name for an object or container, with room for a suffix."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-") or "app"
