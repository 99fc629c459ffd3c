"""Which rank a hang is put down to, on made-up positions."""

import io
import time
from dataclasses import replace

import pytest

from tailcause.analysis.ranks import standstills
from tailcause.model.hangs import Sighting
from tailcause.model.notes import Position
from tailcause.model.tables import SECOND
from tailcause.model.waits import Entered, Wait
from tailcause.pipeline import now
from tailcause.report import findings, whereabouts
from tailcause.store import status

NOW_S = 1000


def group(total, *, name="0", first=0, size=4, last="all_reduce", step=50):
    entries = ["all_reduce\t8\tsync (train.py:9)"] * min(total - 1, 31) + [f"{last}\t8\tf (a.py:1)"]
    return Entered(name, first, 1, size, total, step, entries)


def at(rank, kind, *groups, size=4, still_s=20, **more):
    since_ns = (NOW_S - still_s) * SECOND if still_s and kind != "exited" else 0
    values = {"step": 50, "steps_ended": 50, "t_ns": NOW_S * SECOND, "since_ns": since_ns} | more
    waits = [Wait(rank + 100, "rank", kind, frames=f"{kind} (train.py:{len(kind)})")]
    fixed = {"limit_ns": 10 * SECOND, "is_training": True, "waits": waits, "entered": list(groups)}
    return Position(pid=rank + 100, role="rank", rank=rank, size=size, job="7", **fixed, **values)


def hangs(*positions, heard_s=NOW_S, **more):
    seen = [Sighting(one, "node", 0, heard_s, **more) for one in positions]
    return [findings.hang(hang) for hang, _ in standstills.hangs(seen)]


def waiting(ranks, kind="collective", total=51, **more):
    return [at(rank, kind, group(total), **more) for rank in ranks]


GONE = {"t_ns": (NOW_S - 20) * SECOND}


@pytest.mark.parametrize(
    ("positions", "at_fault", "words"),
    [
        ([at(2, "disk", group(50)), *waiting([0, 1, 3])], (2,), "never entered all_reduce"),
        (
            [at(2, "sleep", group(50)), *waiting([0, 1], "gpu", 53), *waiting([3], "gpu")],
            (2,),
            "collective 51",
        ),
        ([at(1, "stopped", group(51)), *waiting([0, 2, 3])], (1,), "is stopped"),
        ([at(1, "exited", group(50), **GONE), *waiting([0, 2, 3], "gpu")], (1,), "has exited"),
        (
            [*(at(n, "exited", group(50), **GONE) for n in (0, 2, 3)), *waiting([1], "gpu")],
            (1,),
            "one more",
        ),
        ([at(3, "collective", group(51, last="barrier")), *waiting([0, 1, 2])], (3,), "barrier"),
        (
            [*(at(n, "collective", group(51, last="barrier")) for n in (0, 1)), *waiting([2, 3])],
            (),
            "some entered",
        ),
        (waiting(range(4), "gpu"), (), "waiting in the same place"),
        ([at(0, "gpu", group(50, step=49)), *waiting([1, 2, 3], "gpu")], (0,), "never entered"),
        ([at(0, "gpu", group(51, step=50)), *waiting([1, 2, 3], "gpu", 54)], (), "for the GPU"),
        ([at(0, "other", group(50)), at(1, "lock", group(50)), *waiting([2, 3])], (1,), "a lock"),
        ([at(0, "collective", peer=3), at(3, "poll"), *waiting([1, 2], total=0)], (3,), "never"),
        ([at(rank, "disk", group(50)) for rank in range(4)], (), "file system"),
    ],
    ids=[
        "absent", "hosts run ahead", "stopped in it", "died", "one batch more", "another one",
        "half and half", "all alike", "its GPU hung", "only its host is behind", "uncounted",
        "a receive", "all on one disk",
    ],
)  # fmt: skip
def test_the_rank_at_fault(positions, at_fault, words):
    (hang,) = hangs(*positions)
    assert hang.ranks_at_fault == at_fault
    assert words in " ".join(hang.evidence)
    assert not at_fault or hang.groups[0].ranks == at_fault
    assert ("network between" in hang.advice) == (words == "waiting in the same place")


def test_waits_are_followed_across_groups():
    def pair(total, first):
        return group(total, name=f"pair {first}", first=first, size=2)

    (hang,) = hangs(
        *(at(rank, "collective", group(51), pair(9, 0)) for rank in (0, 1)),
        at(2, "collective", group(50), pair(9, 2)),
        at(3, "network", group(50), pair(8, 2)),
    )
    assert hang.ranks_at_fault == (3,)


def test_counts_that_differ_as_far_back_as_is_known_are_not_believed():
    other = group(48)._replace(last=32 * ["broadcast\t8\t"])
    (hang,) = hangs(at(0, "lock", group(50)), *(at(n, "collective", other) for n in (1, 2, 3)))
    assert hang.ranks_at_fault == (0,)


def test_ranks_that_wait_for_one_that_works_do_not_hang():
    assert hangs(at(0, "busy", still_s=0), *waiting([1, 2, 3], still_s=600)) == []


def test_ranks_may_wait_long_for_one_that_is_not_recorded():
    assert hangs(*waiting([1, 2, 3], still_s=130)) == []
    (hang,) = hangs(*waiting([1, 2, 3], still_s=400))
    assert (hang.ranks_at_fault, hang.evidence[-1]) == ((), "there is no data for rank 0")


def test_a_brief_standstill_counts_only_if_the_job_is_killed_in_it():
    brief = [at(0, "sleep", group(50), still_s=5), *waiting([1, 2, 3], still_s=5)]
    assert hangs(*brief) == []
    assert [one.ranks_at_fault for one in hangs(*brief, failed_unix=(NOW_S,))] == [(0,)]


def test_those_that_time_out_first_are_not_blamed():
    stuck = [at(0, "sleep", group(50)), *waiting([1, 2, 3])]
    timed_out = [at(rank, "exited", t_ns=(NOW_S + 600) * SECOND) for rank in (1, 2, 3)]
    (hang,) = hangs(*stuck, *timed_out, heard_s=NOW_S + 700, failed_unix=(NOW_S + 600,))
    assert (hang.ranks_at_fault, hang.seconds, hang.recovered) == ((0,), 620, False)


def test_a_hang_that_ends_has_recovered():
    stuck = [at(0, "sleep", group(50)), *waiting([1, 2, 3])]
    later = [replace(one, t_ns=one.t_ns + SECOND, since_ns=0, waits=[], step=51) for one in stuck]
    assert [(x.seconds, x.recovered) for x in hangs(*stuck, *later, heard_s=2000)] == [(21, True)]


def write_nodes(folder, count, odd, silent_s=0):
    offset_ns = time.time_ns() - NOW_S * SECOND
    for node in range(count // 8):
        (path := folder / f"node{node}.rec").mkdir()
        own = [
            at(
                n,
                "disk" if n == odd else "gpu",
                group(51 - (n == odd), size=count),
                size=count,
                still_s=100,
            )
            for n in range(8 * node, 8 * node + 8)
        ]
        age_ns = silent_s * SECOND * (node == 1)
        status.write(path, status.Status(path.stem, offset_ns - age_ns, NOW_S * SECOND, own))


def test_a_thousand_ranks_fit_one_screen_with_the_odd_one_first(tmp_path):
    write_nodes(tmp_path, 1000, 613)
    found = now.of_folder(tmp_path, time.time())
    whereabouts.show(found, screen := io.StringIO())
    lines = screen.getvalue().splitlines()
    assert len(lines) < 24
    assert "rank 613 held up" in lines[0]
    assert len(found.to_dict()["processes"]) == 1000
    assert found.to_dict()["hangs"][0]["groups"][0]["site"]["state"] == "disk"


def test_a_node_that_falls_silent_as_the_others_stall_is_named(tmp_path):
    write_nodes(tmp_path, 24, None, silent_s=95)
    (hang,) = now.of_folder(tmp_path, time.time()).hangs
    assert hang.ranks_at_fault == list(range(8, 16))
