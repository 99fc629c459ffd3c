"""Steps from logs of no known layout, by what their words and numbers mean."""

import io
import json
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np
import pytest
import tqdm
from tool_logs import T0

from tailcause import InputError
from tailcause.importers import latency
from tailcause.importers.values import Hints


class Line(NamedTuple):
    step: int
    s: float  # of each step since the line before
    total_s: float

    @property
    def at(self):
        return datetime.fromtimestamp(T0 + self.total_s, timezone.utc)

    @property
    def in_epoch(self):
        return (self.step - 1) // 200 + 1, (self.step - 1) % 200 + 1


def lines(every=10, usual_s=0.5):
    """Of 600 steps, 201 to 280 take three times as long."""
    total_s = 0
    for step in range(every, 601, every):
        each_s = usual_s * (3 if 200 < step <= 280 else 1)
        yield Line(step, each_s, total_s := total_s + every * each_s)


def read(tmp_path, form, story=None, head="", **hints):
    text = head + "".join(f"{form(line)}\n" for line in story or lines())
    (tmp_path / "log").write_text(text)
    return latency.read(tmp_path / "log", Hints(timezone="UTC", **hints))


def each_s(log):
    return (log.spans["end_ns"] - log.spans["start_ns"]) / log.spans["size"] / 1e9


def check(log):
    last = log.spans["step"] - 1
    assert each_s(log) == pytest.approx(np.where((last > 200) & (last <= 280), 1.5, 0.5), rel=0.01)
    assert (last[-1], set(log.spans["size"])) == (600, {10})
    assert len(last) >= 57  # a clock cannot time an epoch's first line


FORMS = {
    "a date": lambda x: f"{x.at:%Y-%m-%d %H:%M:%S,%f} - INFO - Training step {x.step}, loss=1.2",
    "no year": lambda x: f"I{x.at:%m%d %H:%M:%S.%f} 1402 train.py:88] global_step = {x.step}",
    "a total": lambda x: f"Step {x.step}/600 | loss 1.2 | elapsed {timedelta(0, x.total_s)}",
    "a total as time": lambda x: f"iter {x.step} loss 1.2 time {x.total_s:.1f}s",
    "a total as t": lambda x: f"[ep 0 step {x.step:5} t={x.total_s:7.0f}s vram= 5904MB] L=0.34",
    "a rate": lambda x: f"(step={x.step:07}) Train Loss: 0.17, Train Steps/Sec: {1 / x.s:.3f}",
    "a unit after it": lambda x: f"INFO:tensorflow:global step {x.step}: loss = 1 ({x.s} sec/step)",
    "a unit before it": lambda x: (
        "| epoch {:3} | {:5}/  200 batches ".format(*x.in_epoch)
        + f"| lr 20.00 | ms/batch {x.s * 1000:.2f} | loss 5.4"
    ),
    "a dict": lambda x: str({"loss": 1.2, "step": x.step, "step_time_ms": x.s * 1000}),
    "a time that the dates explain": lambda x: (
        f"[{x.at:%Y-%m-%d %H:%M:%S}] step: {x.step}, loss: 1.2, time: {x.s * 10_000:.0f}"
    ),
    "epochs": lambda x: (
        f"{x.at:%Y-%m-%d %H:%M:%S} " + "Epoch [{}/3], Step [{}/200], Loss: 1.2".format(*x.in_epoch)
    ),
    "mmengine": lambda x: (
        f"{x.at:%m/%d %H:%M:%S} - mmengine - INFO - "
        + "Epoch(train) [{}][{:3}/200]  ".format(*x.in_epoch)
        + f"lr: 1.0e-03  eta: 1:02:03  time: {x.s}  data_time: 0.1  memory: 9  loss: 1.2"
        + "\nEpoch(val) [1][ 50/60]  eta: 0:00:03  time: 9.0  data_time: 0.1" * (x.step % 200 == 0)
    ),
    "detectron2": lambda x: (
        f"[{x.at:%m/%d %H:%M:%S} d2.utils.events]:  eta: 0:10:00  iter: {x.step}  total_loss: 1.2  "
        f"time: {x.s}  last_time: 0.1  data_time: 0.01  lr: 0.002  max_mem: 2000M"
    ),
    "json with a clock": lambda x: json.dumps({"_step": x.step, "_timestamp": T0 + x.total_s}),
    "json with a rate": lambda x: json.dumps({"step": x.step, "train/steps_per_sec": 1 / x.s}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_tell_the_time_gives_the_same_steps(tmp_path, form):
    check(read(tmp_path, FORMS[form], head="Loaded 3 shards in 12.5s; max_steps: 600\n"))


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("Wall time,Step,Value", lambda x: f"{T0 + x.total_s},{x.step},1.2"),
        ("step,elapsed_s", lambda x: f"{x.step},{x.total_s}"),
        ("time/time_elapsed,time/total_timesteps", lambda x: f"{x.total_s},{x.step}"),
        ("main/loss,iteration,elapsed_time", lambda x: f"1.2,{x.step},{x.total_s}"),
        ("epoch,time,lr/pg0", lambda x: f"{x.step},{x.total_s},0.1"),
        ("iteration,step_time_ms", lambda x: f"{x.step},{x.s * 1000}"),
    ],
)
def test_tables(tmp_path, head, row):
    check(read(tmp_path, row, head=f"{head}\n"))


@pytest.mark.parametrize(
    ("form", "message", "advised"),
    [
        (
            lambda x: f"step {x.step} loss 1.2 time {x.s * 10}s",
            "every 10 steps.*--column interval=time",
            {"columns": {"interval": "time"}},
        ),
        (lambda x: f"step {x.step} elapsed {x.total_s * 1000}", "--unit", {"unit": "ms"}),
        (
            lambda x: f"step {x.step} wallclock_per_step {x.s}s",
            "--column duration=wallclock_per_step",
            {"columns": {"duration": "wallclock_per_step"}},
        ),
        (
            lambda x: f"step {x.step} up={x.total_s}s",
            "--column elapsed=up",
            {"columns": {"elapsed": "up"}},
        ),
        (
            lambda x: f"02/01/2027 {x.at:%H:%M:%S} step {x.step}",
            "--date-order dmy or mdy",
            {"date_order": "dmy"},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_an_option_that_works(tmp_path, form, message, advised):
    with pytest.raises(InputError, match=message):
        read(tmp_path, form)
    check(read(tmp_path, form, **advised))


def test_a_job_that_prints_nvidia_smis_table_is_no_gpu_log(tmp_path):
    with pytest.raises(InputError, match="has losses, but no times"):
        read(tmp_path, lambda x: f"step {x.step} loss 1.2", head="| Fan | GPU-Util  Compute M. |\n")


def test_a_time_beside_its_mean_is_one_steps(tmp_path):
    log = read(tmp_path, lambda x: f"Epoch: [0][{x.step}/900]\tTime {x.s} ( 0.600)\tData 0.2 (0.3)")
    assert (set(log.spans["size"]), set(each_s(log))) == ({1}, {0.5, 1.5})
    assert set(log.loading_ns) == {200_000_000}


def test_whole_seconds_time_short_steps_together(tmp_path):
    log = read(tmp_path, lambda x: f"{x.at:%Y-%m-%d %H:%M:%S} step {x.step}", lines(1, 0.13))
    assert log.spans["size"].sum() == 599
    assert (np.median(each_s(log)), each_s(log).max()) == pytest.approx((0.13, 0.39), rel=0.15)


def drawn(monkeypatch, took_s, **options):
    """What tqdm itself writes for such steps, after a bar of other work."""
    now, stream = [0.0], io.StringIO()
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
    for label, times_s in (("Loading checkpoint shards", [90] * 20), ("Epoch 1", took_s)):
        for each in tqdm.tqdm(times_s, label, file=stream, miniters=1, **options):
            now[0] += each
    return stream.getvalue()


def test_a_bars_rate_gives_what_its_clock_cannot(tmp_path, monkeypatch):
    took_s = np.random.default_rng(0).uniform(0.3, 0.4, 200)
    took_s[[0, 70]] = 12, 0.9
    log = read(tmp_path, str, [drawn(monkeypatch, took_s)])
    assert each_s(log)[20:] == pytest.approx(took_s[20:], abs=0.01)


def test_a_bar_with_a_mean_rate_is_timed_by_its_clock(tmp_path, monkeypatch):
    took_s = [0.9 if 200 <= n < 300 else 0.3 for n in range(600)]
    log = read(tmp_path, str, [drawn(monkeypatch, took_s, smoothing=0)])
    assert log.spans["size"].sum() == 600
    assert (np.median(each_s(log)), each_s(log).max()) == pytest.approx((0.3, 0.9), rel=0.25)


def test_the_steps_that_a_resumed_job_skips_are_not_timed(tmp_path):
    shown = [(0, 0), *((500 + n, 6 * n) for n in range(1, 20))]
    log = read(
        tmp_path,
        lambda x: "9%|#| {}/900 [{:02}:{:02}<10:00, ?it/s]".format(x[0], *divmod(x[1], 60)),
        shown,
    )
    assert (log.spans["size"].sum(), set(each_s(log))) == (18, {6})


def test_finished_bars_are_laid_end_to_end(tmp_path):
    bars = "Epoch {0}/5: 100%|###| 200/200 [01:{1}<00:00, 2.00it/s]\nEpoch {0} | Loss: 1.2\n"
    bars += "100%|###| 9/9 [00:03<00:00, 3.00it/s]"
    log = read(tmp_path, lambda x: bars.format(*x), enumerate([40, 40, 40, 58, 40], 1))
    assert (log.spans["size"].sum(), each_s(log).tolist()) == (1000, [0.5, 0.5, 0.5, 0.59, 0.5])


def test_a_tables_running_total_is_not_offered_as_a_duration(tmp_path):
    def row(x):
        return f"{x.step},{x.total_s}"

    with pytest.raises(InputError, match=r"Add --column elapsed=clock_s, and"):
        read(tmp_path, row, head="step,clock_s\n")
    check(read(tmp_path, row, head="step,clock_s\n", columns={"elapsed": "clock_s"}))
