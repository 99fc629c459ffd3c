"""What a log of durations alone may claim."""

import random

from support import cli

import tailcause


def steps(tmp_path, took_s):
    path, elapsed_s = tmp_path / "train.jsonl", 0
    with path.open("w") as log:
        for row, seconds in enumerate(took_s, 1):
            elapsed_s += seconds
            log.write(f'{{"current_steps": {5 * row}, "elapsed_s": {elapsed_s}}}\n')
    return path


def test_stalls_too_frequent_for_incidents_are_still_told(tmp_path):
    chance = random.Random(1)
    took_s = [chance.uniform(19, 38) if chance.random() < 0.4 else 4 for _ in range(60)]
    findings = tailcause.diagnose(steps(tmp_path, took_s))
    (said,) = [one for one in findings.remarks if "too often" in one]
    assert findings.incidents == ()
    assert said.startswith(f"{5 * sum(x > 4 for x in took_s)} steps took over 3 times")


def test_one_stall_is_an_incident_and_no_remark(tmp_path):
    path = steps(tmp_path, [4] * 30 + [300] + [4] * 30)
    findings = tailcause.diagnose(path)
    assert findings.incidents[0].causes[0].evidence[0] == "only the spans' durations are known"
    assert not any("too often" in one for one in findings.remarks)
    assert "(normally 800 ms a step)" in cli("diagnose", path, "--slowest", "1").stdout


def test_rare_routes_are_no_baseline_for_each_other(tmp_path):
    asked = [("GET /items", 6)] * 20 + [(f"OPTIONS /{x}", 0.1) for x in "abcdefghijkl"]
    asked += [(f"POST /{x}", 400) for x in "abc"]
    line = '[GIN] 2026/03/02 - 10:00:{:02} | 200 | {}ms | ::1 | {} "{}"\n'
    rows = (line.format(at, ms, *route.split()) for at, (route, ms) in enumerate(asked))
    (path := tmp_path / "gin.log").write_text("".join(rows))
    findings = tailcause.diagnose(path)
    assert {one.name: one.count for one in findings.profiles}["other requests"] == 15
    assert findings.incidents == ()


def test_a_line_may_stand_for_very_many_steps(tmp_path):
    rows = (f"{200_000 * row},{16_000 * row}\n" for row in range(1, 31))
    (path := tmp_path / "log.csv").write_text("step,elapsed_s\n" + "".join(rows))
    (profile,) = tailcause.diagnose(path).profiles
    assert (profile.count, profile.p50_ms) == (6_000_000, 80)
