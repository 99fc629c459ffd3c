"""Parsers of /proc and cgroup files, and the clock."""

import numpy as np
import pytest

from tailcause.model.clock import Clock
from tailcause.model.tables import CLOCK, MS, SECOND, table
from tailcause.sources import procfs
from tailcause.sources.procfs import cgroups, owners

V1 = "30 25 0:26 / {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "31 25 0:27 / {0}/unified rw shared:4 - cgroup2 cgroup2 rw\n"
V1_FILES = {
    "cpu.cfs_quota_us": "50000\n",
    "cpu.cfs_period_us": "100000\n",
    "cpu.stat": "nr_throttled 3\nthrottled_time 2500000000\n",
}
V2_FILES = {"cpu.max": "50000 100000\n", "cpu.stat": "usage_usec 9\nthrottled_usec 2500000\n"}


@pytest.mark.parametrize(
    ("mounts", "memberships", "tree", "files"),
    [
        (V1, "3:cpu,cpuacct:/pod/app\n", "cpu", V1_FILES),
        (V2, "0::/pod/app\n", "unified", V2_FILES),
        (V2 + V1, "3:cpu,cpuacct:/pod/app\n0::/elsewhere\n", "cpu", V1_FILES),
    ],
    ids=["v1", "v2", "hybrid"],
)
def test_an_ancestors_quota_is_found(tmp_path, mounts, memberships, tree, files):
    (tmp_path / tree / "pod/app").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / tree / "pod" / name).write_text(text)
    hierarchy = cgroups.Hierarchy(procfs.parse_mounts(mounts.format(tmp_path)))
    lineage = hierarchy.lineage(cgroups.parse_memberships(memberships), "cpu")
    assert [(group.path, group.quota_cores(), group.throttled_s()) for group in lineage] == [
        ("/pod/app", None, None),
        ("/pod", 0.5, 2.5),
        ("/", None, None),
    ]


def test_a_container_sees_only_its_own_subtree():
    mounts = procfs.parse_mounts(
        "30 25 0:26 /docker/abc /sys/fs/my\\040cpu rw - cgroup cgroup rw,cpu\n"
    )
    (group,) = cgroups.Hierarchy(mounts).lineage({"cpu": "/docker/abc"}, "cpu")
    assert str(group.folder) == "/sys/fs/my cpu"


def test_a_name_may_hold_spaces_and_parentheses():
    stat = procfs.parse_stat("7 (a) R (b) S 3 " + "0 " * 34 + "5 0")
    assert (stat.comm, stat.state, stat.parent_pid, stat.cpu) == ("a) R (b", "S", 3, 5)


UID, ID = "0a1b2c3d-1111-2222-3333-444455556666", "ab" * 32


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        (f"/kubepods/burstable/pod{UID}/{ID}", f"Kubernetes pod {UID}"),
        (
            f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/crio-{ID}.scope",
            f"Kubernetes pod {UID}",
        ),
        (f"/system.slice/docker-{ID}.scope", "Docker container abababababab"),
        ("/slurm/uid_1000/job_8841/step_0", "Slurm job 8841"),
        ("/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_batch", "Slurm job sEKNKTV3WPV500"),
        ("/system.slice/my_app.service", "systemd unit my_app.service"),
        ("/", None),
    ],
)
def test_owners(path, owner):
    assert owners.owner(path) == owner


@pytest.mark.parametrize("step_s", [0, 3600, -3600, 2, -2])
def test_a_step_of_the_wall_clock_does_no_harm(step_s):
    def wall_ns(t_ns):
        return t_ns + 1_800_000_000 * SECOND + (t_ns > 10_100 * MS) * step_s * SECOND

    samples_ns, logged_ns = (
        np.arange(0, 20 * SECOND, 250 * MS),
        np.arange(SECOND, 19 * SECOND, 7 * MS),
    )
    clock = Clock(table(CLOCK, len(samples_ns), t_ns=samples_ns, wall_ns=wall_ns(samples_ns)))
    assert np.array_equal(clock.monotonic_ns(wall_ns(logged_ns)), logged_ns)
    assert clock.unix_seconds(15 * SECOND) == 1_800_000_015 + step_s


def test_a_pod_is_named_from_the_kubelets_log_folders(tmp_path, monkeypatch):
    (tmp_path / f"serving_llm-7d9c_{UID}").mkdir()
    monkeypatch.setattr(owners, "POD_LOGS", tmp_path)
    assert owners.owner(f"/kubepods/pod{UID}/{ID}") == "Kubernetes pod serving/llm-7d9c"
