"""`generate k8s`: a manifest for an image, or the user's own with the caches added."""

import contextlib
import re
from collections.abc import Sequence

import yaml

from warmcontainer.config.settings import nearest, parsed
from warmcontainer.config.warm_up_command import parse_warm_up
from warmcontainer.errors import InputError, UsageError
from warmcontainer.generate import deployment, k8s_nim, k8s_platforms, k8s_pods, k8s_snapshot
from warmcontainer.generate.common import (
    DeployedContainer,
    Options,
    env_of_image,
    target_for,
    target_for_image,
)
from warmcontainer.generate.deployment import (
    GPU_VARIABLE,
    HOOK_VOLUME,
    TOOLS,
    TOOLS_IMAGE,
    WORKPLACE,
    Role,
    Step,
)
from warmcontainer.generate.k8s_pods import Node, label_for
from warmcontainer.generate.k8s_snapshot import Covered
from warmcontainer.planner import kinds
from warmcontainer.planner.container import Container, clean_path, covering
from warmcontainer.planner.keys import digest, folder_name, split_reference
from warmcontainer.planner.kind import Scope
from warmcontainer.text import text_files, yaml_files, yaml_nodes
from warmcontainer.text.quoting import for_kubernetes, yaml_data, yaml_text, yaml_words
from warmcontainer.text.yaml_nodes import Addition, data_of, expanded

NODE_FOLDER = "/var/lib/warmcontainer"
_ANY_UID = "65532"
_FILTERS = {"yaml": yaml_text, "words": yaml_words}


def manifest(
    image: str, user: str, command: str, daemonset: bool, restricted: bool, options: Options
) -> str:
    """Return a Deployment or DaemonSet for the image, with its caches."""
    if not re.fullmatch(r"(0|[1-9][0-9]{0,9})?", user) or int(user or 0) >= 1 << 31:
        raise UsageError(f"--user: {user!r} is not a uid", fix="Kubernetes takes only a number")
    if restricted and user == "0":
        raise UsageError("--restricted does not allow uid 0", fix="give --user another uid")
    user = user or (_ANY_UID if restricted else "")
    words = parsed("--command", command, parse_warm_up).command if command else ()
    asked = Container(image, user, command=words)
    target = target_for_image(asked, options, shares_node=not restricted)
    name = label_for(split_reference(image)[0].rpartition("/")[2])
    variant = "restricted" if restricted else "deployment"
    if daemonset:
        variant = "daemonset"
    text = options.templates.render(
        f"k8s.{variant}.yaml.j2",
        target.deployment.profile.name,
        _FILTERS,
        framework=target.deployment.profile.title,
        name=name,
        image=image,
        tools_image=options.tools_image or TOOLS_IMAGE,
        user=user,
        resumes=bool(options.agent_image),
        command=[for_kubernetes(word) for word in words],
    )
    source = f"the template k8s.{variant}.yaml.j2"
    documents = yaml_files.parse(text, source)
    for index, document in enumerate(documents):
        for found in k8s_pods.objects_in(data_of(expanded(document, source)), source):
            if (pod := next(k8s_pods.pods_in(found), None)) and pod.children("containers"):
                container = pod.children("containers")[0]
                steps = target.steps(options, precompiles=not daemonset)
                additions = _additions(pod, container, target, steps, restricted, options)
                # The DaemonSet's own container only keeps the pod alive.
                additions = [a for a in additions if not daemonset or a.path == pod.path]
                text = _changed(text, documents, {index: additions}, source, options)
                return _resuming(text, [Covered(index, container.path, target)], source, options)
    raise InputError(f"{source} holds no pod", fix="correct the template")


def changed_manifest(path: str, names: Sequence[str], restricted: bool, options: Options) -> str:
    """Return the user's manifest with caches for its GPU containers, or for the named ones."""
    text = text_files.read_text(path, yaml_files.MAX_BYTES)
    text += "" if text.endswith("\n") else "\n"
    documents = yaml_files.parse(text, path)
    held = [list(k8s_pods.objects_in(data_of(expanded(d, path)), path)) for d in documents]
    objects = [found for in_document in held for found in in_document]
    candidates = [
        (index, found, pod, container)
        for index, in_document in enumerate(held)
        for found in in_document
        for pod, container in k8s_platforms.containers_in(found)
    ]
    for found in objects:
        covered = {container.path for _, owner, _, container in candidates if owner is found}
        for place in k8s_pods.gpu_requests(found.values, found.path):
            if place not in covered:
                where = f"{found.where}: {'.'.join(map(str, place))}"
                options.say.warn(
                    f"{where} asks for a GPU, but is no pod's container, and gets no cache"
                )
    if not candidates:
        raise InputError(
            f"{path} holds no pod or pod template",
            fix="give the manifest that has the containers",
        )
    known = [container.text("name") for *_, container in candidates]
    for name in sorted(set(names) - set(known)):
        raise UsageError(
            f"{path} has no container {name!r}", fix=f"did you mean {nearest(name, known)!r}?"
        )
    chosen = [
        (index, found, pod, container)
        for index, found, pod, container in candidates
        if (
            container.text("name") in names
            if names
            else k8s_platforms.is_nim(found)
            or k8s_pods.asks_for_gpu(pod, container, objects, env_of_image)
        )
    ]
    if not chosen:
        raise InputError(f"no container in {path} asks for a GPU", fix="name some with --container")
    additions: dict[int, list[Addition]] = {}
    covered_ones = []
    for index, found, pod, container in chosen:
        added, target = _additions_to(found, pod, container, objects, restricted, options)
        if added:
            additions.setdefault(index, []).extend(added)
        if target:
            covered_ones.append(Covered(index, container.path, target))
    text = _changed(text, documents, additions, path, options)
    return _resuming(text, covered_ones, path, options)


def _resuming(text: str, covered: Sequence[Covered], source: str, options: Options) -> str:
    if not options.agent_image:
        return text
    return k8s_snapshot.with_snapshots(text, covered, source, options)


def _additions_to(
    found: Node,
    pod: Node,
    container: Node,
    objects: Sequence[Node],
    restricted: bool,
    options: Options,
) -> tuple[list[Addition], DeployedContainer | None]:
    """Return what one container of the user's manifest gets, and its plan if it has one of ours."""
    if k8s_platforms.is_nim(found):
        return k8s_nim.additions(found, container, objects, options), None
    if _prefix(container) in k8s_pods.volume_types(pod):
        name = container.text("name")
        options.say(f"note: {found.where}: {name} has its caches already, and is left as it is")
        return [], None
    if note := k8s_platforms.knative_note(found):
        options.say(f"note: {found.where}: {note}")
        restricted = True
    stand_in = "" if container.text("image") else k8s_platforms.stand_in_image(found)
    if stand_in:
        container = container._replace(values={**container.values, "image": stand_in})
    target = _target_for(found, pod, container, objects, restricted, options)
    steps = target.steps(options, precompiles=not stand_in)
    if stand_in:  # The steps need an image that can be named.
        tools = options.tools_image or TOOLS_IMAGE
        steps = [step._replace(image=step.image or tools) for step in steps]
    return _additions(pod, container, target, steps, restricted, options), target


def _target_for(
    owner: Node,
    pod: Node,
    container: Node,
    objects: Sequence[Node],
    restricted: bool,
    options: Options,
) -> DeployedContainer:
    """Plan one container of a manifest, and warn of what the file cannot show."""
    asked, unseen = k8s_pods.container_of(owner, pod, container, objects)
    if not asked.image:
        raise InputError(
            f"{owner.where}: the container {container.text('name')} has no image",
            fix="give the whole manifest, not a patch",
        )
    for source in unseen:
        options.say.warn(
            f"{owner.where}: {source} is not in this file; if it sets a cache variable, "
            "remove that variable from the result, where `env` would beat it"
        )
    pinned = deployment.is_pinned(asked.image)
    target = target_for(asked, options, asked.image, pinned, shares_node=not restricted)
    plan, types = target.deployment.plan, k8s_pods.volume_types(pod)
    env = target.deployment.facts.env | dict(plan.environment)
    ours = [slot.kind for slot in plan.slots]
    for kind in kinds.KINDS:
        if kind not in ours and kind.scope != Scope.DOWNLOADS and env.get(kind.variable):
            mount = covering(clean_path(env[kind.variable]), asked.mounts)
            if mount and mount.source and types.get(mount.source) not in k8s_pods.LOCAL_VOLUMES:
                options.say.warn(
                    f"{owner.where}: {kind.variable} points into the volume "
                    f"{mount.source}; nodes that share it can corrupt each other's caches"
                )
    return target


def _prefix(container: Node) -> str:
    """Return the start of the name of everything that is added for this container."""
    name = container.text("name")
    label = label_for(name)
    return f"warmcontainer-{label}" if label == name else f"warmcontainer-{digest(name)}"


def _additions(
    pod: Node,
    container: Node,
    target: DeployedContainer,
    steps: Sequence[Step],
    restricted: bool,
    options: Options,
) -> list[Addition]:
    """Return the variables, mounts, init containers and volumes to add for one container."""
    planned, prefix = target.deployment, _prefix(container)
    own = {"image": planned.facts.container.image}
    if policy := container.text("imagePullPolicy"):
        own["imagePullPolicy"] = policy
    user = k8s_pods.user_of(pod, container)
    # An init container shares the pod's GPUs and quota with those that come after it.
    env = [e.values for e in container.children("env") if GPU_VARIABLE.fullmatch(e.text("name"))]
    like_container = {"resources": yaml_data(container.child("resources").values)}
    like_container |= {"env": yaml_data(env)} if env else {}
    hook = planned.plan.hook_slot.hook if planned.plan.hook_slot else ""
    hook_mount = {f"{prefix}-hook": f"{WORKPLACE}/{HOOK_VOLUME}"} if hook else {}
    text = options.templates.render(
        "k8s.additions.yaml.j2",
        planned.profile.name,
        _FILTERS,
        environment={k: for_kubernetes(v) for k, v in planned.plan.environment.items()},
        volume=prefix,
        mounts=planned.volumes,
        throwaway=planned.plan.throwaway,
        hook=hook,
        node_folder=f"{NODE_FOLDER}/{folder_name(planned.plan.name)}",
        needs_tools=any(step.needs_tools for step in steps),
        restricted=restricted,
        user=user if user.isdigit() and int(user) else _ANY_UID,
        steps=[
            {
                "name": f"{prefix}-{step.role}{step.number or ''}",
                "settings": {"image": step.image} if step.image else own,
                "gpu": like_container if step.needs_gpu else {},
                "command": [for_kubernetes(word) for word in step.command],
                "folders": [list(map(for_kubernetes, folder)) for folder in step.folders],
                "mounts": ({prefix: WORKPLACE} if step.role != Role.TOOLS else {})
                | ({f"{prefix}-tools": TOOLS} if step.needs_tools else {})
                | (hook_mount if step.role == Role.SEED else {}),
            }
            for step in steps
        ],
    )
    source = "the template k8s.additions.yaml.j2"
    paths = dict.fromkeys(("env", "volumeMounts"), container.path)
    if steps:
        paths |= dict.fromkeys(("initContainers", "volumes"), pod.path)
    return [
        Addition(paths[key.value], key.value, items.value)
        for document in yaml_files.parse(text, source)
        if isinstance(document, yaml.MappingNode)
        for key, items in document.value
        if key.value in paths and isinstance(items, yaml.SequenceNode)
    ]


def _changed(
    text: str,
    documents: Sequence[yaml.Node],
    additions: dict[int, list[Addition]],
    source: str,
    options: Options,
) -> str:
    """Return the text with the additions made.

    It only adds lines where that gives the right result. If not, it rewrites that one document.
    """
    starts = [text.rfind("\n", 0, d.start_mark.index) + 1 for d in documents]
    for index in sorted(additions, reverse=True):
        document, joined = documents[index], yaml_nodes.joined(additions[index])
        wanted = expanded(document, source)
        yaml_nodes.add_to_nodes(wanted, joined)
        start, end = starts[index], document.end_mark.index
        longer = yaml_nodes.add_to_text(text, document, joined)
        with contextlib.suppress(InputError):
            own_text = longer and longer[start : end + len(longer) - len(text)]
            results = [
                data_of(expanded(d, source)) for d in yaml_files.parse(own_text or "", source)
            ]
            if longer and results == [data_of(wanted)]:
                text = longer
                continue
        options.say(
            f"note: {source}, line {document.start_mark.line + 1}: lines cannot be added to its "
            "aliases or brackets, so this document was written out anew, without its comments"
        )
        before = text[: document.start_mark.index]
        before += "\n" if before and not before.endswith("\n") else ""
        text = before + yaml_nodes.serialize(wanted) + text[end:]
    return text
