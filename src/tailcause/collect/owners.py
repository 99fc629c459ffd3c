"""Turns a cgroup path into the name that people use for its owner."""

import re
from collections.abc import Iterable

# The first match wins: pods and Slurm jobs also sit inside containers and systemd units.
_OWNERS = [
    (r"kubepods.*?pod([0-9a-f]{8}[-_][-_0-9a-f]{27})", "Kubernetes pod {}"),
    (r"/slurm[^/]*/(?:uid_\d+/)?job_(\d+)", "Slurm job {}"),
    (r"slurmstepd\.scope/(?:job_)?(\d+|s[0-9A-Z]{13})", "Slurm job {}"),
    (r"docker[-/]([0-9a-f]{12})", "Docker container {}"),
    (r"libpod-(?:conmon-)?([0-9a-f]{12})", "Podman container {}"),
    (r".*/([^/]+\.(?:service|scope))", "systemd unit {}"),
]


def owner(path: str) -> str | None:
    for pattern, text in _OWNERS:
        if match := re.search(pattern, path):
            # systemd writes the dashes of a pod's UID as underscores.
            return text.format(match[1].replace("_", "-") if "kubepods" in pattern else match[1])
    return None


def most_telling(paths: Iterable[str]) -> str | None:
    """Under cgroup v1 a process has many paths, and most of them are the root."""
    return max(paths, key=lambda path: (owner(path) is not None, len(path)), default=None)
