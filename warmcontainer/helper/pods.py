"""What a pod's spec says of its snapshot. Nothing here is taken from the container on trust."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warmcontainer.helper import codec, hosts, kube_api, launch
from warmcontainer.helper.container import Container
from warmcontainer.helper.protocol import (
    SHARED,
    STATE,
    UNSAFE_CAPABILITIES,
    Cause,
    Failure,
    Needs,
    Obstacle,
    Step,
    Target,
)
from warmcontainer.helper.stored import Snapshot
from warmcontainer.helper.tickets import Ticket

ANNOTATION = "warmcontainer.io/snapshot"
OUR_VOLUMES = "warmcontainer-"
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
_IMAGE = "the container's image"
# Every other field of the container is in the key, whether we know it or not.
_LEFT_OUT = (*PROBES, "env", "envFrom", "volumeMounts", "ports", "imagePullPolicy", "restartPolicy")
_OF_THE_POD = (
    *("securityContext", "serviceAccountName", "runtimeClassName", "resources"),
    *("hostNetwork", "hostAliases"),
)
Spec = Mapping[str, Any]


class Recipe(NamedTuple):
    """How a pod's snapshot is taken and woken. It is the pod's annotation."""

    ready: Step
    """Without a path, a listening port is enough."""
    timeout_s: float
    requests: list[Step] = []  # noqa: RUF012
    may_refuse: bool = False
    """Whether those are a known server's, which not every model takes."""
    before_snapshot: list[Step] = []  # noqa: RUF012
    after_restore: list[Step] = []  # noqa: RUF012
    key_options: list[str] = []  # noqa: RUF012
    """The options and variables that may hold a known server's API key."""
    has_plugin: bool = False
    option: str = ""
    """These two are as in `snapshot.sleep.Sleep`."""
    format: int = 1


class Pod(NamedTuple):
    """A pod whose container waits for the agent."""

    target: Target
    ticket: Ticket
    recipe: Recipe
    top: str
    """The folder of its namespace's snapshots."""
    image: str
    owner: str
    """The UID of its Job or ReplicaSet."""

    def why_none_fits(self, found: list[Snapshot]) -> str:
        key = self.ticket.key
        keys = [each.record.key for each in found if each.record.key.get(_IMAGE) == key[_IMAGE]]
        if not keys:
            return "its namespace has no snapshot of its image"
        differing = min((hosts.other_fields_that_differ(key, each) for each in keys), key=len)
        return f"the nearest snapshot differs in {', '.join(differing[:3]) or 'the agent'}"


def of_process(pid: int, has_gpu: bool, tools: str) -> Pod:
    """Return the pod whose container has this first process. Raises Failure."""
    pod, uid = kube_api.pod_of(pid), kube_api.uid_in_cgroup(pid)
    metadata, spec, mounts = (
        pod["metadata"],
        pod["spec"],
        Container(Target(uid, pid, [], [])).mounts,
    )
    # No container can mount anything, so only one can have that folder.
    own, *others = [each for each in _containers(spec) if STATE in _mounts(each)] or [{}]
    if others or not own or STATE not in mounts:
        raise Failure("its pod has no single container that resumes", Cause.CONTAINER)
    if found := list(obstacles(spec, own)):
        raise Failure(found, Cause.CONTAINER)
    recipe = _recipe_in(metadata)
    inputs, own_folders = sorted_mounts(spec, own)
    key = _key(spec, own, pid) | {"its hooks": _digest(codec.encode(recipe))}
    key |= {"namespace": metadata["namespace"], "its own folders": _digest(own_folders)}
    own_folders += [path for path, mount in mounts.items() if mount.is_anonymous_volume]
    hooks = with_key(recipe.after_restore, recipe, pid)
    on_host = bool(spec.get("hostNetwork"))
    needs = Needs(inputs, own_folders, on_host, has_gpu, hooks, recipe.timeout_s, is_in_a_pod=True)
    owner = next((each["uid"] for each in metadata.get("ownerReferences", ())), uid)
    ticket = Ticket(needs, key | hosts.this_one(), tools, [], attempt=owner)
    top = f"{SHARED}/{metadata['namespace']}"
    return Pod(needs.target(uid, pid), ticket, recipe, top, own["image"], owner)


def obstacles(spec: Spec, container: Spec) -> Iterator[Obstacle]:
    """Yield what rules a snapshot out. A value is a manifest's text, or the API's."""
    context = container.get("securityContext") or {}
    for name in (context.get("capabilities") or {}).get("add") or ():
        if name.upper().removeprefix("CAP_") in UNSAFE_CAPABILITIES:
            yield Obstacle(f"the capability {name} would let it take over the agent", "drop that")
    for field in ("hostPID", "hostIPC", "shareProcessNamespace"):
        if str(spec.get(field)).lower() == "true":
            cure = "leave that out; an emptyDir in memory at /dev/shm gives it shared memory"
            yield Obstacle(f"{field} shares a namespace", cure)
    if str(spec.get("hostUsers")).lower() == "false":
        yield Obstacle("it has a user namespace", "leave hostUsers out")
    if "@sha256:" not in (container.get("image") or ""):
        problem = "its image is not named by a digest, so nodes could have different ones"
        yield Obstacle(problem, "write it as NAME@sha256:…, which `docker images --digests` shows")


def with_key(steps: list[Step], recipe: Recipe, pid: int) -> list[Step]:
    """Give a known server's requests its API key, which may come from a Secret."""
    words = launch.command(pid)
    given = dict(itertools.pairwise(words)) | launch.environment(pid)
    given |= dict(word.split("=", 1) for word in words if word.startswith("-") and "=" in word)
    key = next((given[name] for name in recipe.key_options if name in given), "")
    return [step._replace(key=key) if step.key else step for step in steps]


def _recipe_in(metadata: Spec) -> Recipe:
    try:
        recipe = codec.decode(Recipe, json.loads(metadata["annotations"][ANNOTATION]))
    except (KeyError, ValueError) as error:
        raise Failure(f"its annotation {ANNOTATION} is damaged", Cause.CONTAINER) from error
    if recipe.format > Recipe._field_defaults["format"]:
        raise Failure("a newer release than the agent's has generated it", Cause.CONTAINER)
    return recipe


def _key(spec: Spec, container: Spec, pid: int) -> dict[str, str]:
    """The variables count by their values, wherever those come from."""
    fields = {f"the container's {k}": v for k, v in container.items() if k not in _LEFT_OUT}
    fields |= {f"the pod's {name}": spec.get(name) for name in _OF_THE_POD}
    types = _volume_types(spec)
    for path, mount in _mounts(container).items():
        fields[f"the mount at {path}"] = [types[mount["name"]], bool(mount.get("readOnly"))]
    variables = launch.variables(pid, but=(kube_api.NAMESPACE_VARIABLE, kube_api.POD_VARIABLE))
    return {name: _digest(value) for name, value in fields.items()} | variables


def sorted_mounts(spec: Spec, container: Spec) -> tuple[list[str], list[str]]:
    """Return the inputs, and the folders that belong to the snapshot. The rest are our caches."""
    others = (each for each in _containers(spec) if each is not container)
    shared = {mount["name"] for each in others for mount in _mounts(each).values()}
    types, inputs, own_folders = _volume_types(spec), [], {"/dev/shm"}
    for path, mount in _mounts(container).items():
        is_whole = not (mount.get("subPath") or mount.get("subPathExpr"))
        is_own = types[mount["name"]] == "emptyDir" and is_whole and mount["name"] not in shared
        if is_own and path != STATE:
            own_folders.add(path)
        elif not mount["name"].startswith(OUR_VOLUMES):
            inputs.append(path)
    return inputs, sorted(own_folders)


def _containers(spec: Spec) -> list[Spec]:
    lists = ("containers", "initContainers", "ephemeralContainers")
    return [each for name in lists for each in spec.get(name, ())]


def _mounts(container: Spec) -> dict[str, Spec]:
    return {each["mountPath"].rstrip("/"): each for each in container.get("volumeMounts", ())}


def _volume_types(spec: Spec) -> dict[str, str]:
    return {each["name"]: min(set(each) - {"name"}) for each in spec.get("volumes", ())}


def _digest(value: object) -> str:
    return launch.digest(json.dumps(value, sort_keys=True))
