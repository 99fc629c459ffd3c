"""PyTorch's flight-recorder dumps."""

import json
import os
import pickle

import pytest
from support import sample

import tailcause


def entry(number, name="all_reduce", state="scheduled", sizes=(8,)):
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "time_created_ns": 1_800_000_000 * 10**9,
        "input_sizes": [list(sizes)],
        "frames": [{"name": "step", "filename": "/job/train.py", "line": len(name)}],
    }


def write(folder, by_rank, encode=pickle.dumps):
    for rank, entries in by_rank.items():
        dump = {"pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(encode(dump))
    return folder


WAITS = [entry(4, state="completed"), entry(5)]


@pytest.mark.parametrize("encode", [pickle.dumps, lambda x: json.dumps(x).encode("utf-8-sig")])
@pytest.mark.parametrize(
    ("odd", "at_fault", "words"),
    [
        ({1: WAITS[:1]}, (1,), "never entered all_reduce"),
        ({1: [entry(5, "broadcast")]}, (1,), "entered broadcast"),
        ({1: [entry(5, sizes=[9])]}, (1,), "entered all_reduce [9]"),
        ({1: [entry(4), entry(5)]}, (1,), "never finished"),
        ({}, (1,), "wrote no dump"),
        ({1: WAITS}, (), "waiting in the same place"),
    ],
)
def test_the_rank_at_fault(tmp_path, odd, at_fault, words, encode):
    findings = tailcause.diagnose(write(tmp_path, {0: WAITS, 2: WAITS} | odd, encode))
    (hang,) = findings.hangs
    assert hang.ranks_at_fault == at_fault == tuple(one.rank for one in findings.stragglers)
    assert words in " ".join(hang.evidence)
    assert hang.groups[-1].site.stack == ("step (train.py:10)",)
    assert [one.method for one in findings.incidents] == ["hang"]


@pytest.mark.parametrize(
    ("name", "ranks"), [("lock_gil_1st", (9, 14)), ("gpu_error_1st", (12, 14))]
)
def test_real_hangs_of_sixteen_ranks(name, ranks):
    (hang,) = tailcause.diagnose(sample(f"flight-recorder/{name}")).hangs
    assert hang.ranks_at_fault == ranks


def test_gloo_calls_a_collective_finished_once_it_has_timed_out(tmp_path):
    calls = [entry(n) | {"profiling_name": "gloo:all_reduce", "retired": True} for n in (4, 5)]
    write(
        tmp_path, {0: calls, 1: calls[:1], 2: calls}, lambda x: pickle.dumps(x | {"pg_config": {}})
    )
    (hang,) = tailcause.diagnose(tmp_path).hangs
    assert hang.ranks_at_fault == (1,)
    assert tailcause.diagnose(write(tmp_path, {1: calls})).hangs == ()


def test_a_pickle_runs_no_code_and_a_cut_one_is_named(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(tailcause.InputError, match=r"rank_0 is not a complete .*mkdir"):
        tailcause.diagnose(write(tmp_path, {0: [Trap()]}))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(tailcause.InputError, match="rank_0 is not a complete"):
        tailcause.diagnose(write(tmp_path, {0: WAITS}, lambda x: pickle.dumps(x)[:-9]))
