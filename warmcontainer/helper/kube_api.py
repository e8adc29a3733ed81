"""Ask Kubernetes which pod a process belongs to."""

import contextlib
import http.client
import json
import os
import re
import ssl
from pathlib import Path
from typing import Any

from warmcontainer.helper import launch, proc
from warmcontainer.helper.protocol import Cause, Failure

NAMESPACE_VARIABLE, POD_VARIABLE = "WARMCONTAINER_NAMESPACE", "WARMCONTAINER_POD"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# The kubelet names a pod's cgroup by its UID. With systemd, the dashes are underscores.
_UID = re.compile(r"(?<=[/-]pod)[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}")
_TIMEOUT_S = 5


def uid_in_cgroup(pid: int) -> str:
    """Return the outermost, since a container may be able to name cgroups below its own."""
    return "".join(_UID.findall(proc.text(pid, "cgroup"))[:1])


def pod_of(pid: int) -> dict[str, Any]:
    """Return the pod of a process. Its variables only say where to look."""
    env = launch.environment(pid)
    namespace, name = env.get(NAMESPACE_VARIABLE, ""), env.get(POD_VARIABLE, "")
    if _NAME.fullmatch(namespace) and _NAME.fullmatch(name):
        pod = _get(f"/api/v1/namespaces/{namespace}/pods/{name}")
        if pod.get("metadata", {}).get("uid") == uid_in_cgroup(pid).replace("_", "-"):
            return pod
    raise Failure("it is not the pod that its variables name", Cause.CONTAINER)


def _get(path: str) -> dict[str, Any]:
    address = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' authorities do not meet that.
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"}
    link = http.client.HTTPSConnection(*address, timeout=_TIMEOUT_S, context=trust)
    try:
        with contextlib.closing(link):
            link.request("GET", path, headers=headers)
            reply = link.getresponse()
            found: dict[str, Any] = json.load(reply)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failure(f"the agent cannot reach Kubernetes: {error}", Cause.CONTAINER) from error
    if reply.status == http.client.FORBIDDEN:
        raise Failure("the agent has no RoleBinding in its namespace", Cause.CONTAINER)
    return found
