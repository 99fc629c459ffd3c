"""Real frameworks, in jobs that do not know of tailcause. The jobs are in `jobs/`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hooked import hooked, plain
from jobs.parts import PAUSE_S
from support import NO_CAPABILITIES, ROOT, cli, free_port

import tailcause
from tailcause.model.tables import Activity

JOBS = ROOT / "tests/jobs"
PAUSE_MS = PAUSE_S * 1000
RANKS, STEPS, LATE_RANK = 3, 60, 1  # as in gloo_ranks.py, which would import PyTorch here
slow = pytest.mark.slow


def both(folders, job, *parts):
    """With the hooks, and what the job says without them."""
    with ThreadPoolExecutor() as pool:
        without = pool.submit(plain, JOBS / job, *parts, cwd=folders.mktemp("plain"))
        seen = hooked(JOBS / job, *parts, cwd=folders.mktemp("hooked"))
    return seen, {name: part["result"] for name, part in without.result().items()}


def steps(count, **others):
    return {"train_step": count, **others}


BASICS = {"workers": steps(10), "gan": steps(10), "validation": steps(9, evaluation=2)}
COUNTS = {
    "torch_loops.py": {
        **BASICS,
        "epochs": steps(10),
        "persistent_workers": steps(10),
        "nested_loaders": steps(6),
        "loader_in_a_worker": steps(6),
        "two_loaders": steps(8),
        "prefetching_thread": steps(8),
        "accumulation": steps(4),
        "accumulation_read_ahead": steps(4),
        "gan_without_loader": steps(10),
        "gan_with_a_rare_generator": steps(10),
        "optimizer_changed": steps(10),
        "nested_optimizers": steps(6),
        "lbfgs": steps(4),
        "sharded_groups": steps(6),
        "skipped_by_the_scaler": steps(8),
        "no_optimizer": steps(6),
        "inference": {"inference_step": 7},
        "inference_left_early": {"inference_step": 6},
        "validation_left_early": steps(9, evaluation=2),
        "validation_from_an_endless_loader": steps(9, evaluation=2),
        "validation_without_loader": steps(9, evaluation=2),
        "frozen_layer": steps(9),
        "checkpoints": steps(9, checkpoint=2),
        "left_with_a_batch_in_hand": steps(5),
        "pickles": steps(3),
        "nothing_is_kept_alive": steps(3),
        "errors": steps(4),
    },
    "compiled_loops.py": {
        "whole_graph": steps(9),
        "compiled_optimizer": steps(6),
        "compiled_step": steps(6),
        "lazy_backward": steps(4),
        "scripted": steps(4),
    },
    "trainer_loops.py": {
        "accelerate": steps(8, evaluation=2, checkpoint=2),
        "trainer": steps(10, evaluation=3, checkpoint=2),
        "trainer_predicts": {"inference_step": 3},
        "lightning_fits": steps(6, evaluation=2, checkpoint=2),
        "pytorch_lightning_fits": steps(6, evaluation=2, checkpoint=2),
        "lightning_gan": steps(12, evaluation=2, checkpoint=2),
        "lightning_predicts": {"inference_step": 5},
    },
    "jax_loops.py": {
        **dict.fromkeys(("training", "recompiling", "jitted_anew", "two_functions"), steps(10)),
        **dict.fromkeys(("with_effects", "scanned", "mapped", "finding_nans"), steps(10)),
        "evaluating": steps(10, evaluation=2),
        "running_ahead": steps(41),
        "inference": {"inference_step": 7},
        "only_jaxs_own": {},
        "server_on_a_socket": {},
        "server_on_a_thread": {},
        "server_on_an_event_loop": {},
        "nothing_is_kept_alive": steps(3),
        "with_a_pytorch_loader": steps(6),
    },
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each job runs once, when a test first asks for it."""
    done = {}

    def run(job):
        if job not in done:
            done[job] = both(tmp_path_factory, job)
        return done[job]

    return run


def check(seen, without, part, counts):
    found = seen.part(part)
    assert (found.counts, seen.notice) == (counts, "")
    assert found.said == without[part]  # the losses' bits and the RNG's state, among others
    spans = found.rows("spans")
    assert (spans["start_ns"][1:] >= spans["end_ns"][:-1]).all()
    assert len(set(np.r_[spans["pid"], found.activities(Activity.LOADING)["pid"]])) <= 1
    return found


def check_pauses_are_in_no_step(found):
    """The jobs pause in each evaluation and checkpoint, between epochs, and after the last step."""
    for name in ("train_step", "inference_step"):
        later = found.spans(name)[1:]  # the first may import and start workers
        assert (later["end_ns"] - later["start_ns"] < PAUSE_MS * 1e6).all()
    for name in ("evaluation", "checkpoint"):
        assert (found.ms(name) >= PAUSE_MS).all()
    assert set(found.rows("open_spans")["start_ns"]) <= set(found.rows("spans")["start_ns"])


def test_a_plain_loop_has_its_steps_and_the_same_losses(tmp_path_factory):
    seen, without = both(tmp_path_factory, "torch_loops.py", *BASICS)
    for part, counts in BASICS.items():
        check_pauses_are_in_no_step(check(seen, without, part, counts))


@slow
@pytest.mark.parametrize(("job", "part"), [(job, part) for job in COUNTS for part in COUNTS[job]])
def test_counts_are_the_programs_and_results_are_unchanged(ran, job, part):
    found = check(*ran(job), part, COUNTS[job][part])
    if job in ("torch_loops.py", "trainer_loops.py"):
        check_pauses_are_in_no_step(found)


@slow
@pytest.mark.parametrize(
    ("job", "part", "name", "least_ms"),
    [
        ("torch_loops.py", "epochs", "train_step", 10),
        ("torch_loops.py", "nested_loaders", "train_step", 10),
        ("torch_loops.py", "inference", "inference_step", 10),
        ("trainer_loops.py", "trainer", "train_step", 6),
        ("trainer_loops.py", "lightning_fits", "train_step", 10),
    ],
)
def test_the_loaders_wait_is_in_the_step_once(ran, job, part, name, least_ms):
    found = ran(job)[0].part(part)
    loading_ms = found.within_ms(Activity.LOADING, name)
    assert (least_ms <= loading_ms).all()
    assert (loading_ms <= found.ms(name)).all()
    waits = found.activities(Activity.LOADING)
    assert (waits["start_ns"][1:] >= waits["end_ns"][:-1]).all()


@slow
def test_starting_workers_is_loading_in_the_epochs_first_step(ran):
    found = ran("torch_loops.py")[0].part("workers")
    waits, spans = found.activities(Activity.LOADING), found.spans("train_step")[:, None]
    is_within = (waits["start_ns"] >= spans["start_ns"]) & (waits["end_ns"] <= spans["end_ns"])
    assert is_within.sum(1).tolist() == [2, 1, 1, 1, 1] * 2


@slow
def test_a_steps_size_is_the_elements_of_its_own_batches(ran):
    seen = ran("torch_loops.py")[0]
    assert seen.part("accumulation").spans("train_step")["size"].tolist() == [24] * 4
    assert np.isnan(seen.part("lbfgs").spans("train_step")["size"]).all()
    read_ahead = ran("trainer_loops.py")[0].part("accelerate")
    assert read_ahead.spans("train_step")["size"].tolist() == [16, 16, 16, 4] * 2


@slow
def test_a_step_covers_the_whole_period(ran):
    seen = ran("torch_loops.py")[0]
    assert np.flatnonzero(seen.part("stall").ms("train_step") >= PAUSE_MS).tolist() == [3, 6]
    for part in ("gan", "gan_without_loader"):
        assert (seen.part(part).ms("train_step")[1:] >= 10).all()
    for part in ("training", "two_functions", "finding_nans"):
        assert (ran("jax_loops.py")[0].part(part).ms("train_step")[1:] >= 10).all()


@slow
def test_a_step_that_is_stuck_is_seen_before_it_ends(ran):
    found = ran("torch_loops.py")[0].part("stuck_in_backward")
    assert found.spans("train_step")["start_ns"][3] in found.rows("open_spans")["start_ns"]
    stacks = [found.telemetry.label("stack", n) for n in found.activities(Activity.STACK)["value"]]
    assert any("torch_loops.py" in stack for stack in stacks)
    assert not any("wrapping.py" in stack for stack in stacks)


@slow
def test_nothing_is_kept_alive_or_gets_into_a_checkpoint(ran):
    for job in ("torch_loops.py", "jax_loops.py"):
        assert all(ran(job)[0].part("nothing_is_kept_alive").said)
    assert ran("torch_loops.py")[0].part("checkpoints").said[1] == 0
    for part in ("trainer", "lightning_fits"):
        said = ran("trainer_loops.py")[0].part(part).said
        assert (said["mentions"], said["steps"]) == (
            [],
            COUNTS["trainer_loops.py"][part]["train_step"],
        )


def compiling_steps(found):
    return np.flatnonzero(found.within_ms(Activity.COMPILING, "train_step")).tolist()


@slow
def test_torch_compile_is_named_also_after_a_reset(ran):
    seen = ran("compiled_loops.py")[0]
    found = seen.part("whole_graph")
    first = found.compiled[0]
    assert first.startswith("forward (compiled_loops.py:")
    assert found.compiled == [first, f"{first}, recompiled", f"{first}, recompiled"]
    assert compiling_steps(found) == [0, 3, 6]
    assert seen.part("lazy_backward").compiled == ["Sequential", "the backward pass"]


@slow
def test_jax_compiling_is_named(ran):
    found = ran("jax_loops.py")[0].part("recompiling")
    first, again = dict.fromkeys(what for what in found.compiled if what.startswith("step"))
    assert first.startswith("step (jax_loops.py:")
    assert again == f"{first}, recompiled"
    assert compiling_steps(found) == [0, 1, 6]  # the job's `abs` of the first loss is in step 1
    assert found.within_ms(Activity.COMPILING, "train_step")[6] <= found.ms("train_step")[6]


@slow
def test_the_wait_for_a_jax_evaluation_is_not_in_the_next_step(ran):
    found = ran("jax_loops.py")[0].part("evaluating")
    assert found.ms("train_step")[[4, 8]].sum() < found.ms("evaluation")[1]


@slow
def test_jax_steps_between_two_reads_share_their_time(ran):
    tens = ran("jax_loops.py")[0].part("running_ahead").ms("train_step")[1:].reshape(4, 10)
    # Queueing one takes a hundredth of the time that the read then waits.
    assert np.median(tens.max(1) / np.median(tens, 1)) < 5


@slow
def test_a_jitted_function_is_as_it_was(ran):
    seen, without = ran("jax_loops.py")
    said = seen.part("the_jitted_object").said
    assert said == without["the_jitted_object"]
    assert said[3] is False  # the call did not go through Python
    assert said[-1] is False  # PyTorch was not imported
    assert seen.part("finding_nans").said[1] == [4]


@slow
@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_a_late_rank_is_named_with_no_edit_and_no_root(tmp_path, launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", RANKS, *address]
    job = [
        *(torchrun if launcher == "torchrun" else []),
        JOBS / "gloo_ranks.py",
        tmp_path / "store",
    ]
    done = cli("run", "-o", tmp_path / "r", "--", sys.executable, *job, prefix=NO_CAPABILITIES)
    assert done.returncode == 0, done.stderr
    findings = tailcause.diagnose(tmp_path / "r")
    assert findings.spans == RANKS * STEPS
    assert [one.rank for one in findings.stragglers] == [LATE_RANK]
