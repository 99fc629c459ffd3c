"""Nsight Systems' SQLite export, made up from its documented schema."""

import sqlite3
from contextlib import closing

import pytest

import tailcause
from tailcause import InputError

MS, BASE_S = 1_000_000, 1_800_000_000
SCHEMA = f"""
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE NVTX_EVENTS (start INT, end INT, eventType INT, text TEXT, globalTid INT, textId INT);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start INT, end INT, globalTid INT, correlationId INT);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (
    start INT, end INT, correlationId INT, globalPid INT, demangledName INT);
CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs INT);
INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES ({BASE_S * 10**9});
INSERT INTO StringIds VALUES (1, 'void gemm<float>(float*)'), (2, 'ncclDevKernel_AllReduce'),
    (3, 'data loading');
"""


def export(path, processes, name="step {}"):
    """A process is its steps' ms of loading, computing and all-reduce."""
    with closing(sqlite3.connect(path)) as base, base:

        def add(table, *values):
            base.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

        base.executescript(SCHEMA)
        for pid, steps in enumerate(processes, 4100):
            process, now = 1 << 48 | pid << 24, 0
            for n, parts in enumerate(steps):
                loaded, computed, end = (now + sum(parts[:count]) * MS for count in (1, 2, 3))
                if name:
                    add("NVTX_EVENTS", now, end, 59, name.format(n + 100), process | pid, None)
                    add("NVTX_EVENTS", now, loaded, 59, None, process | pid, 3)
                for kernel, edges in enumerate([(loaded, computed), (computed, end)], 1):
                    launch = 2 * n + kernel
                    add("CUPTI_ACTIVITY_KIND_RUNTIME", loaded, loaded + 1, process | pid, launch)
                    add("CUPTI_ACTIVITY_KIND_KERNEL", *edges, launch, process, kernel)
                now = end
    return path


def test_steps_are_split_and_a_slow_loader_is_named(tmp_path):
    steps = [(110 if 30 <= n < 35 else 10, 60, 10) for n in range(45)]
    findings = tailcause.diagnose(export(tmp_path / "a ?#'.sqlite", [steps]))
    (profile,), (incident,) = findings.profiles, findings.incidents
    parts = {one.part: one.ms for one in profile.typical}
    assert parts == {"gpu": 60, "input_pipeline": 10, "network": 10}
    assert (incident.start, incident.slow_spans) == (pytest.approx(BASE_S + 2.4, abs=1e-3), 5)
    assert incident.causes[0].cause == "input_pipeline"


def test_each_process_is_a_rank(tmp_path):
    processes = [[(5, 90, 5) if rank == 2 else (5, 50, 45)] * 6 for rank in range(4)]
    findings = tailcause.diagnose(export(tmp_path / "a", processes))
    assert [(one.rank, one.excess_ms) for one in findings.stragglers] == [(2, 240)]
    assert any("Rank 2 here is process 4102" in text for text in findings.remarks)


def test_with_no_steps_the_refusal_says_how_to_get_them(tmp_path):
    steps = [[(10, 60, 10)] * 9]
    with pytest.raises(InputError, match=r"no NVTX ranges.*nvtx\.range"):
        tailcause.diagnose(export(tmp_path / "a", steps, name=""))
    with pytest.raises(InputError, match=r"ranges decode, data loading.*--column step="):
        tailcause.diagnose(path := export(tmp_path / "b", steps, name="decode"))
    assert tailcause.diagnose(path, columns={"step": "decode"}).profiles[0].p50_ms == 80
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="nsys export"):
        tailcause.diagnose(path)
