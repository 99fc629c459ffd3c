"""Turns a cgroup path into the name that people use for its owner."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

POD_LOGS = "/var/log/pods"

# The first match wins: pods and Slurm jobs also sit inside containers and systemd units.
_OWNERS = [
    # A static pod's id is a hash, with no dashes.
    (r"kubepods.*?pod([0-9a-f]{8}[-_][-_0-9a-f]{27}|[0-9a-f]{32})", "Kubernetes pod {}"),
    (r"/slurm[^/]*/(?:uid_\d+/)?job_(\d+)", "Slurm job {}"),
    (r"slurmstepd\.scope/(?:job_)?(\d+|s[0-9A-Z]{13})", "Slurm job {}"),
    (r"docker[-/]([0-9a-f]{12})", "Docker container {}"),
    (r"libpod-(?:conmon-)?([0-9a-f]{12})", "Podman container {}"),
    (r".*/([^/]+\.(?:service|scope))", "systemd unit {}"),
]


def owner(path: str) -> str | None:
    for pattern, text in _OWNERS:
        if match := re.search(pattern, path):
            return text.format(_pod_name(match[1]) if "kubepods" in pattern else match[1])
    return None


def _pod_name(uid: str) -> str:
    """The kubelet keeps each pod's logs in a folder called NAMESPACE_NAME_UID."""
    uid = uid.replace("_", "-")  # systemd writes its dashes as underscores
    with suppress(OSError):
        for folder in os.listdir(POD_LOGS):
            if folder.endswith(f"_{uid}"):
                return "/".join(folder.split("_")[:2])
    return uid


def most_telling(paths: Iterable[str]) -> str | None:
    """Under cgroup v1 a process has many paths, and most of them are the root."""
    return max(paths, key=lambda path: (owner(path) is not None, len(path)), default=None)
