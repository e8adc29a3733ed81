"""Serving platforms, whose resources hold a container in a shape of their own."""

from collections.abc import Iterator

from warmcontainer.generate import k8s_pods
from warmcontainer.generate.k8s_pods import Node

_KSERVE_COMPONENTS = ("predictor", "transformer", "explainer")
# Each of these keys holds the fields of a container, whose image the cluster may choose.
_KSERVE_MODELS = (
    *("model", "huggingface", "pytorch", "tensorflow", "triton", "onnx"),
    *("sklearn", "xgboost", "lightgbm", "paddle", "pmml", "art"),
)
KNATIVE_NOTE = (
    "Knative mounts a hostPath read-only, so the caches are in an emptyDir: give --cache-image, or "
    "bake the image. Set kubernetes.podspec-init-containers to enabled in Knative's config-features"
)
KSERVE_NOTE = (
    "with the annotation serving.kserve.io/deploymentMode: Standard or RawDeployment, the caches "
    "are kept on the node. Without it KServe may run on Knative. "
)


def containers_in(found: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each container of a resource, after whatever has the fields of its pod."""
    for pod in k8s_pods.pods_in(found):
        yield from ((pod, container) for container in pod.children("containers"))
    spec = found.child("spec") if is_nim(found) or _is_kserve(found) else None
    if spec and is_nim(found):
        image = spec.child("image")
        reference = ":".join(filter(None, [image.text("repository"), image.text("tag")]))
        user = {"runAsUser": spec.text("userID") or "1000"}
        fields = {"name": _name(found), "image": reference, "securityContext": user}
        yield spec, spec._replace(values={**spec.values, **fields})
    elif spec:
        for component in _KSERVE_COMPONENTS:
            pod = spec.child(component)
            for model in (pod.child(key) for key in _KSERVE_MODELS if pod.values.get(key)):
                yield (
                    pod,
                    model._replace(
                        values={**model.values, "name": model.text("name") or component}
                    ),
                )


def stand_in_image(found: Node) -> str:
    """Name the cache of a KServe model whose image the cluster chooses. Nothing for any other."""
    namespace = k8s_pods.label_for(found.child("metadata").text("namespace") or "default")
    return f"kserve.invalid/{namespace}/{_name(found)}" if _is_kserve(found) else ""


def knative_note(found: Node) -> str:
    """Return what to tell the user if the resource may run on Knative, and else nothing."""
    if found.text("apiVersion").startswith("serving.knative.dev/"):
        return KNATIVE_NOTE
    mode = found.child("metadata", "annotations").text("serving.kserve.io/deploymentMode")
    is_plain = mode in ("Standard", "RawDeployment")
    return KSERVE_NOTE + KNATIVE_NOTE if _is_kserve(found) and not is_plain else ""


def is_nim(found: Node) -> bool:
    return found.text("kind") == "NIMService"


def _is_kserve(found: Node) -> bool:
    return found.text("kind") == "InferenceService"


def _name(found: Node) -> str:
    return k8s_pods.label_for(found.child("metadata").text("name"))
