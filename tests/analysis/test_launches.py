"""Which ranks are one job, where the launcher gives it no id."""

import pytest

from tailcause.analysis.ranks import launches
from tailcause.collect.pathless import Pathless
from tailcause.model import launch


def torchrun(rank, address, run_id="none"):
    host, _, port = address.partition(":")
    place = {"MASTER_ADDR": host, "MASTER_PORT": port or "29500"}
    named = {"TORCHELASTIC_RUN_ID": run_id} if run_id else {}
    return {"RANK": str(rank), "WORLD_SIZE": "2"} | place | named


def jobs(*ranks, **options):
    """Each rank is its host, its number and its MASTER_ADDR. Gives their places in the list."""
    placed = [
        (host, launch.rank_of(1, torchrun(rank, address, **options)), index)
        for index, (host, rank, address) in enumerate(ranks)
    ]
    return sorted(map(sorted, launches.grouped(placed)))


@pytest.mark.parametrize("run_id", ["none", None], ids=["torchrun", "bare variables"])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([("a", 0, "a"), ("b", 1, "a"), ("c", 0, "c"), ("d", 1, "c")], [[0, 1], [2, 3]]),
        ([("a", 0, "a:1"), ("a", 1, "a:1"), ("a", 0, "a:2"), ("a", 1, "a:2")], [[0, 1], [2, 3]]),
        ([(host, rank, "127.0.0.1") for host in "ab" for rank in (0, 1)], [[0, 1], [2, 3]]),
        ([("a", 0, "a"), ("d", 1, "c")], [[0], [1]]),
        ([("a", 0, "localhost"), ("b", 1, "a")], [[0, 1]]),
        ([("a", 0, ""), ("a", 1, "127.0.0.1")], [[0, 1]]),
    ],
    ids=["two jobs", "on one host", "on loopback", "half of each", "its own name", "set late"],
)
def test_jobs_of_one_size_are_told_apart_by_where_they_meet(ranks, expected, run_id):
    assert jobs(*ranks, run_id=run_id) == expected


def test_an_id_outranks_the_address():
    assert jobs(("a", 0, "a"), ("b", 1, "10.0.0.1"), run_id="run-7") == [[0, 1]]


def test_two_torchruns_on_a_host_do_not_share_a_recorder():
    assert launch.job_id(torchrun(0, "a:1")) == launch.job_id(torchrun(1, "a:1"))
    assert launch.job_id(torchrun(0, "a:1")) != launch.job_id(torchrun(0, "a:2"))


def test_a_recording_to_share_keeps_the_job_together_without_its_address():
    ranks = [Pathless()([launch.rank_of(1, torchrun(rank, "10.1.2.3"))])[0] for rank in (0, 1)]
    assert "10.1.2.3" not in repr(ranks)
    assert launches.grouped(zip("ab", ranks, "ab", strict=True)) == [["a", "b"]]
