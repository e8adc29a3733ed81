"""Caches for a NIMService. It takes variables but no volumes, so they go to its model store."""

from collections.abc import Sequence

import yaml

from warmcontainer.generate import k8s_pods
from warmcontainer.generate.common import Options, target_for
from warmcontainer.generate.deployment import is_pinned
from warmcontainer.generate.k8s_pods import Node
from warmcontainer.planner.keys import folder_name
from warmcontainer.planner.kind import ROOT
from warmcontainer.text.quoting import for_kubernetes
from warmcontainer.text.yaml_nodes import Addition

_NODE = "WARMCONTAINER_NODE"


def additions(found: Node, spec: Node, objects: Sequence[Node], options: Options) -> list[Addition]:
    """Return the variables that give each node and image a folder of its own in the store."""
    storage = spec.child("storage")
    if any(entry.text("name") == _NODE for entry in spec.children("env")):
        options.say(f"note: {found.where} has its caches already, and is left as it is")
        return []
    if storage.text("readOnly").lower() == "true" or "emptyDir" in storage.values:
        options.say.warn(
            f"{found.where} gets no cache, since its storage is read-only or ends with the pod; "
            "give it a writable one, or bake the image"
        )
        return []
    if options.cache_image:
        options.say.warn(f"{found.where} cannot be seeded from --cache-image; bake the image")
    asked, _ = k8s_pods.container_of(found, spec, spec, objects)
    unseeded = options._replace(cache_image="")
    target = target_for(
        asked, unseeded, asked.image, is_pinned(asked.image), can_mount=False, shares_node=False
    )
    # Nodes that share the store must not share a cache.
    folder = f"/model-store/.warmcontainer/$({_NODE})/{folder_name(asked.image)}"
    env: list[dict[str, object]] = [
        {"name": _NODE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    ]
    for name, value in target.deployment.plan.environment.items():
        env.append({"name": name, "value": for_kubernetes(value).replace(ROOT, folder)})
    items = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(env).value
    return [Addition(spec.path, "env", items)]
