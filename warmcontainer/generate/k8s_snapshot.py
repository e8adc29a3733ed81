"""`generate k8s --snapshot`: have a manifest's pods resume, and add their Job and the agent."""

import copy
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from warmcontainer.errors import EngineError, InputError
from warmcontainer.generate import k8s_pods, k8s_recipe
from warmcontainer.generate.common import DeployedContainer, Options
from warmcontainer.generate.k8s_pods import Node, label_for
from warmcontainer.helper import codec, pods
from warmcontainer.helper.kube_api import NAMESPACE_VARIABLE, POD_VARIABLE
from warmcontainer.helper.protocol import STATE, TOOLS, VOLUME, Failure
from warmcontainer.planner.keys import digest
from warmcontainer.snapshot.line import INIT_VARIABLE
from warmcontainer.text import yaml_files, yaml_nodes
from warmcontainer.text.quoting import for_kubernetes, yaml_text, yaml_words
from warmcontainer.text.yaml_nodes import append, data_of, expanded, follow, put

_FILTERS = {"yaml": yaml_text, "words": yaml_words}
_TOOLS_VOLUME, _STATE_VOLUME = f"{pods.OUR_VOLUMES}init", f"{pods.OUR_VOLUMES}state"
_POD = ("spec", "template", "spec")
_ANY_UID = 65532


class Covered(NamedTuple):
    """A container of a manifest that has been given its caches."""

    document: int
    path: k8s_pods.Path
    target: DeployedContainer


def with_snapshots(text: str, covered: Sequence[Covered], source: str, options: Options) -> str:
    """Return the manifest with those containers' documents written anew, and with more."""
    documents, workloads = yaml_files.parse(text, source), []
    if not covered or len({each.document for each in covered}) < len(covered):
        raise InputError(
            f"{source}: --snapshot needs one container of each pod, without our additions",
            fix="give your own manifest, and name that container with --container",
        )
    for index, path, target in sorted(covered, key=lambda each: -each.document):
        old, new = documents[index], expanded(documents[index], source)
        found = next(k8s_pods.objects_in(data_of(new), source))
        if path[:-1] != (*_POD, "containers") or found.text("kind") == "Job":
            raise InputError(
                f"{found.where}: --snapshot cannot take this kind",
                fix="give a Deployment, a StatefulSet or a DaemonSet",
            )
        if found.child("spec").children("volumeClaimTemplates"):
            raise InputError(
                f"{found.where}: a Job cannot have its volumeClaimTemplates",
                fix="give the pods one claim that they share",
            )
        _have_resume(new, found, int(path[-1]), target, options)
        job = _job(new, found, int(path[-1]))
        before = text[: old.start_mark.index]
        before += "\n" if before and not before.endswith("\n") else ""
        both = "---\n".join(map(yaml_nodes.serialize, (new, job)))
        text = before + both + text[old.end_mark.index :]
        workloads.append(found)
    classes = (found.child(*_POD).text("runtimeClassName") for found in workloads)
    return text + options.templates.render(
        "k8s.agent.yaml.j2",
        "",
        _FILTERS,
        image=options.agent_image,
        namespaces=sorted({found.child("metadata").text("namespace") for found in workloads}),
        runtime_class=next(filter(None, classes), ""),
    )


def _have_resume(
    document: yaml.Node, found: Node, number: int, target: DeployedContainer, options: Options
) -> None:
    """Put our init in front of the container's program."""
    pod = found.child(*_POD)
    container, where = pod.children("containers")[number], f"{found.where}: no snapshot can work"
    if obstacles := list(pods.obstacles(pod.values, container.values)):
        cures = "; ".join(obstacle.cure for obstacle in obstacles)
        raise InputError(f"{where}: {Failure(obstacles)}", fix=cures)
    _warn_of_own_values(found, container, options)
    recipe = k8s_recipe.recipe_for(container, target)
    annotation = ("spec", "template", "metadata", "annotations", pods.ANNOTATION)
    put(document, annotation, json.dumps(codec.encode(recipe)))

    entrypoint, arguments = _command(container, target)
    put(document, (*container.path, "command"), [f"{TOOLS}/pid1", "--", *entrypoint])
    put(document, (*container.path, "args"), arguments or None)
    for name, field in ((NAMESPACE_VARIABLE, "namespace"), (POD_VARIABLE, "name")):
        source = {"fieldRef": {"fieldPath": f"metadata.{field}"}}
        append(document, (*container.path, "env"), {"name": name, "valueFrom": source})
    append(document, (*container.path, "env"), {"name": INIT_VARIABLE, "value": "restore pod"})
    tools = {"name": _TOOLS_VOLUME, "mountPath": TOOLS, "readOnly": True}
    for mount in (tools, {"name": _STATE_VOLUME, "mountPath": STATE}):
        append(document, (*container.path, "volumeMounts"), mount)
    append(document, (*_POD, "volumes"), {"name": _TOOLS_VOLUME, "emptyDir": {}})
    append(document, (*_POD, "volumes"), {"name": _STATE_VOLUME, "emptyDir": {"medium": "Memory"}})
    append(document, (*_POD, "initContainers"), _install_step(pod, container, options))


def _command(container: Node, target: DeployedContainer) -> tuple[list[str], list[str]]:
    """Return `command` and `args`, with what Kubernetes would take from the image."""
    command, arguments, image = (
        container.words("command"),
        container.words("args"),
        target.seen.image,
    )
    if command:
        return list(command), list(arguments)
    if not image.id:
        raise EngineError(
            f"cannot tell the entrypoint of {container.text('image')}",
            fix="pull that image, or give the container a `command`",
        )
    entrypoint, default = (list(map(for_kubernetes, w)) for w in (image.entrypoint, image.command))
    return entrypoint, list(arguments) or default


def _install_step(pod: Node, container: Node, options: Options) -> dict[str, Any]:
    user = k8s_pods.user_of(pod, container)
    return {
        "name": _TOOLS_VOLUME,
        "image": options.agent_image,
        "command": ["/usr/bin/python3", "-S", "-m", "warmcontainer.helper.install"],
        "securityContext": {
            "runAsUser": (user.isdigit() and int(user)) or _ANY_UID,
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "resources": {"limits": {"cpu": "500m", "memory": "256Mi"}},
        "volumeMounts": [{"name": _TOOLS_VOLUME, "mountPath": VOLUME}],
    }


def _warn_of_own_values(found: Node, container: Node, options: Options) -> None:
    for variable in container.children("env"):
        field = variable.child("valueFrom", "fieldRef").text("fieldPath")
        if field and field not in ("metadata.namespace", "spec.serviceAccountName"):
            options.say.warn(
                f"{found.where}: {variable.text('name')} is its {field}, and no pod resumes whose "
                "value differs from the Job's; have the program read it later, from a volume"
            )
    if found.child(*_POD).text("enableServiceLinks").lower() != "false":
        options.say(
            f"note: {found.where}: each Service adds variables to its pods, so a new one makes "
            "them start from the caches; `enableServiceLinks: false` avoids that"
        )


def _job(document: yaml.Node, found: Node, number: int) -> yaml.Node:
    """Return the Job for a changed workload. Its name changes with the pod, as a Job's must."""
    template = follow(document, _POD[:2])
    assert template
    metadata = found.child("metadata")
    name = f"{label_for(metadata.text('name'))}-snapshot-{digest(data_of(template))[:8]}"
    job = yaml_nodes.node_of(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name},
            "spec": {"completions": 3, "parallelism": 1, "backoffLimit": 0},
        }
    )
    put(job, ("metadata", "namespace"), metadata.text("namespace") or None)
    put(job, _POD[:2], copy.deepcopy(template))
    # With the workload's labels, its Service would send clients to these pods.
    put(job, (*_POD[:2], "metadata", "labels"), {"warmcontainer.io/takes": name})
    put(job, (*_POD, "restartPolicy"), "Never")
    containers = follow(job, (*_POD, "containers"))
    assert containers
    own = containers.value.pop(number)
    for other in containers.value:  # As sidecars they end with the Job.
        put(other, ("restartPolicy",), "Always")
        append(job, (*_POD, "initContainers"), other)
    containers.value = [own]
    # A probe would be in the way of the dump, and a host port in that of the running pods.
    for field in (*pods.PROBES, "ports"):
        put(own, (field,), None)
    put(own, ("env", -1, "value"), "take pod")
    return job
