"""The vLLM hook on a stand-in, by the plugin's entry point, under `run`, and by both."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import NO_CAPABILITIES, ROOT, cli

from tailcause.model.tables import MS, Activity, SpanSource
from tailcause.store import reader

ENTRY_POINT = re.search(
    r'\[project.entry-points."vllm.general_plugins"\]\ntailcause = "(.*)"',
    (ROOT / "pyproject.toml").read_text(),
)[1]
TOKENS = [40, 1, 90, 2, 30, 3]
IDLE_S = 0.4
JOB = f"""
import os, sys, time

case = sys.argv[1]
if "early" in case:  # as in the API server, from which the engine may be forked
    from tailcause.instrument.frameworks.serving.engine_steps import register
    register()
    assert "vllm" not in sys.modules
from vllm.v1.engine import core

core.plugins_loaded = "early" in case
if "unknown" in case:
    del core.Scheduler._preempt_request
preempted = 0 if "unknown" in case else 3
engine = core.EngineCoreProc("async" in case)
outputs = engine.run_busy_loop([(40, 0), (1, 0), (90, preempted), (2, 0), (0, 0)])
engine.step_fn()
if preempted:
    engine.scheduler.reset_prefix_cache()
time.sleep({IDLE_S})
engine.is_interrupted_once = "interrupted" in case
outputs += engine.run_busy_loop([(0, 0), (30, 0), (3, 0)])
try:
    engine.run_busy_loop([(-1, 0)])
except ValueError as error:
    outputs.append(str(error))
time.sleep({IDLE_S})
os.write(1, f"{{case}}|{{os.getpid()}}|{{outputs}}\\n".encode())
"""
PLUGIN, NO_RUN = f"ENTRY_POINT={ENTRY_POINT}", "PYTHONPATH="
MARKED = {
    "run": [],
    "run async": [],
    "run async interrupted": [],
    "plugin": [PLUGIN, NO_RUN],
    "plugin async": [PLUGIN, NO_RUN],
    "plugin early": [NO_RUN],
    "both async": [PLUGIN],
    "allowed": ["VLLM_PLUGINS=other,tailcause"],
}
UNMARKED = {
    "not allowed": ["VLLM_PLUGINS=other"],
    "none allowed": ["VLLM_PLUGINS="],
    "skipped": [PLUGIN, "TAILCAUSE_SKIP_HOOKS=vllm"],
    "skipped plugin": [PLUGIN, NO_RUN, "TAILCAUSE_SKIP_HOOKS=vllm"],
    "unknown": [],
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """One recording of all the cases, each a process."""
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "vllm/v1/engine").mkdir(parents=True)
    (folder / "vllm/__init__.py").write_text("__version__ = '0.35'")
    shutil.copy(Path(__file__).parents[1] / "vllm_stand_in.py", folder / "vllm/v1/engine/core.py")
    (folder / "vllm/v1/outputs.py").write_text("class AsyncModelRunnerOutput: ...")
    (folder / "job.py").write_text(JOB)
    script = " & ".join(
        shlex.join(["env", *variables, sys.executable, "job.py", case])
        for case, variables in (MARKED | UNMARKED).items()
    )
    command = ("run", "-o", "rec", "--", "sh", "-c", f"{script} & wait")
    done = cli(*command, prefix=NO_CAPABILITIES, cwd=folder)
    lines = [line.split("|") for line in done.stdout.splitlines() if line.count("|") == 2]
    assert len(lines) == len(MARKED | UNMARKED), done.stderr
    return reader.read(folder / "rec"), {case: (int(pid), said) for case, pid, said in lines}


def rows(engines, table, case):
    telemetry, cases = engines
    found = telemetry[table]
    return np.sort(found[found["pid"] == cases[case][0]], order="start_ns")


def test_outputs_and_errors_are_the_engines_own(engines):
    outputs = {said for _, said in engines[1].values()}
    assert outputs == {str([40, 1, 90, 2, 0, 0, 30, 3, "the device failed"])}


@pytest.mark.parametrize("case", MARKED)
def test_each_batch_that_ran_is_one_step_of_its_own_size(engines, case):
    steps = rows(engines, "spans", case)
    assert steps["size"].tolist() == TOKENS
    assert {engines[0].label("span", name) for name in steps["name"].tolist()} == {"engine_step"}
    assert set(steps["source"]) == {SpanSource.STEP_HOOK}
    # No step ends before the device can have done its batch and those ahead of it.
    for busy in (steps[:4], steps[4:]):
        assert (busy["end_ns"] - busy["start_ns"][0] >= np.cumsum(busy["size"]) * MS).all()
    assert (steps["start_ns"][1:] >= steps["end_ns"][:-1]).all()


@pytest.mark.parametrize("case", MARKED)
def test_idle_time_is_in_no_step(engines, case):
    steps = rows(engines, "spans", case)
    assert steps["start_ns"][4] - steps["end_ns"][3] >= IDLE_S * 1000 * MS
    assert set(rows(engines, "open_spans", case)["start_ns"]) <= set(steps["start_ns"])


@pytest.mark.parametrize("case", MARKED)
def test_only_preemptions_for_lack_of_cache_are_reported(engines, case):
    activities = rows(engines, "activities", case)
    assert activities["value"][activities["kind"] == Activity.PREEMPTING].tolist() == [3]


@pytest.mark.parametrize("case", ["run", "both async"])
def test_wait_for_the_gpu_is_marked_once_and_inside_its_step(engines, case):
    steps, marks = rows(engines, "spans", case), rows(engines, "activities", case)
    waits = marks[marks["kind"] == Activity.AWAITING_GPU]
    step = np.searchsorted(steps["end_ns"], waits["end_ns"])
    assert len(set(step)) == len(waits) > 0
    assert (waits["start_ns"] >= steps["start_ns"][step]).all()


def test_step_goes_on_when_a_new_request_interrupts_its_wait(engines):
    case = "run async interrupted"
    step, marks = rows(engines, "spans", case)[-1], rows(engines, "activities", case)
    (wait,) = marks[marks["kind"] == Activity.AWAITING_WORKERS]
    assert step["start_ns"] <= wait["start_ns"] < wait["end_ns"] <= step["end_ns"]


@pytest.mark.parametrize("case", UNMARKED)
def test_it_can_be_off(engines, case):
    assert len(rows(engines, "spans", case)) == 0


def test_an_unknown_version_is_named(engines):
    assert "the vllm hook does not support vllm.v1.engine.core (0.35" in str(engines[0].unobserved)
