"""Damaged input ends in a result or a clear error.

TAILCAUSE_FUZZ=N tries N times as many cases, unseeded.
"""

import gzip
import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from generated import save
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from made_up import JOB, NEIGHBOUR, WORK, episode
from tool_logs import REQUESTS
from tool_logs import STEPS as STEP_LOGS
from tool_logs import story as rows_of

import tailcause
from tailcause import InputError
from tailcause.agent.live import Live
from tailcause.analysis.detect.detector import detect
from tailcause.collect.sink import Sink
from tailcause.collect.spans.ring_reader import RingReader
from tailcause.importers import raw
from tailcause.instrument import ring as _ring
from tailcause.model.notes import Task
from tailcause.model.rows import table
from tailcause.model.states import State
from tailcause.model.tables import LEDGER, MS, SECOND, SPANS
from tailcause.model.thresholds import MIN_EXCESS_NS
from tailcause.store import packing

TIMES = int(os.environ.get("TAILCAUSE_FUZZ", 0))
EFFORT = settings(
    max_examples=40 * (TIMES or 1),
    derandomize=not TIMES,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def lines(head, row, count=12):
    return head + "".join(f"{row(n)}\n" for n in range(count))


def inspected(n):
    timing = {"coll": "AllReduce", "coll_sn": n // 2, "coll_exec_time_us": 100 + n}
    header = {"id": "0x1", "rank": n % 2, "n_ranks": 2}
    return {"header": header, "metadata": {"hostname": "h", "pid": n % 2}, "coll_perf": timing}


STEPS = [{"ph": "X", "name": f"ProfilerStep#{n}", "ts": n * 100, "dur": 90} for n in range(9)]
KERNEL = {"ph": "X", "cat": "kernel", "name": "ncclKernel", "ts": 20, "dur": 5}
BENCH = {"ttfts": [0.1] * 9, "itls": [[0.01]] * 9, "start_times": list(range(9))}
FILES = {
    "csv": lines("timestamp,latency_ms,size,tid\n", lambda n: f"{1800000000 + n}.5,10.5,3,7"),
    "dates": lines("start;duration\n", lambda n: f"2027-01-15 08:00:{n:02}+01:00;0,5"),
    "jsonl": lines("", lambda n: json.dumps({"start": 1.8e9 + n, "end": 1.8e9 + n + 0.5})),
    "ranks": lines("rank,step,kind,duration\n", lambda n: f"{n % 3},{n // 3},work,0.{n % 3 + 1}"),
    "profiler": json.dumps({"distributedInfo": {"rank": 1}, "traceEvents": [*STEPS, KERNEL]}),
    "inspector": lines("", lambda n: json.dumps(inspected(n))),
    "bench": json.dumps(BENCH | {"input_lens": [5] * 9, "output_lens": [2] * 9}),
    "megatron": lines(
        "",
        lambda n: (
            f"[2027-01-15 08:00:{n:02}] iteration {n}/ 20 | "
            "elapsed time per iteration (ms): 900.5 |"
        ),
    ),
    "any lines": lines("", lambda n: f"08:00:{n:02} Epoch [1][{n}/20] time: 0.9 data: 0.1 loss 2"),
    "totals": lines("step,elapsed,loss\n", lambda n: f"{10 * n},0:{n:02}:30,1.5"),
    "bars": lines("", lambda n: f" 5%|#| {n}/20 [00:{2 * n:02}<00:10,  2.10s/it]"),
    "gpu csv": lines(
        "timestamp, index, clocks.sm [MHz], clocks_event_reasons.active\n",
        lambda n: f"2027/01/15 08:00:{n:02}.000, 0, 1980 MHz, 0x0000000000000004",
    ),
    "gpu dmon": lines(
        "#Date Time gpu pwr pclk tviol\n", lambda n: f"20270115 08:00:{n:02} 0 300 1980 0"
    ),
}
FILES |= {
    f"tool: {kind}": write(rows_of(12, [4], [7] * (kind in REQUESTS)))
    for kind, write in (REQUESTS | STEP_LOGS).items()
    if TIMES or kind in ("jmeter", "aiperf", "guidellm", "otlp", "ingress-nginx", "torchtitan")
}
PIECES = st.sampled_from(
    [
        *(bytes([c]) for c in b',;"\n\t\0{}[]:-.e9# \xff'),
        b"",
        b"null",
        b"NaN",
        b"1e999",
        b"1e300",
        b"9" * 30,
        b"[N/A]",
        b"true",
        b"[]",
        b"{}",
        b"\\ud800",
        b"\r\n",
    ]
)
EDITS = st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 12), PIECES), max_size=4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FILES)
@EFFORT
@given(edits=EDITS, is_cut=st.booleans())
def test_damaged_files(tmp_path, kind, edits, is_cut):
    data = FILES[kind].encode()
    for at, length, piece in edits:
        at %= len(data) + 1
        data = data[:at] + piece + (b"" if is_cut and not length else data[at + length :])
    (tmp_path / "f").write_bytes(data)
    (tmp_path / "log").write_text(FILES["csv"])
    files = {"gpu": tmp_path / "f", "latency": tmp_path / "log"} if "gpu" in kind else {}
    try:
        findings = tailcause.diagnose(**files or {"latency": tmp_path / "f"}, timezone="UTC")
    except InputError:
        assert edits
    else:
        json.dumps(findings.to_dict(), allow_nan=False)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    story = episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)])
    return save([story.telemetry()], tmp_path_factory.mktemp("whole")) / "node.rec"


@EFFORT
@given(which=st.integers(0, 100), at=st.integers(0, 20_000))
def test_a_recording_cut_at_any_byte(tmp_path, recording, which, at):
    shutil.copytree(recording, tmp_path / "r", dirs_exist_ok=True)
    files = sorted(file for file in (tmp_path / "r").iterdir() if file.stat().st_size)
    file = files[which % len(files)]
    os.truncate(file, at % file.stat().st_size)
    try:
        findings = tailcause.diagnose(tmp_path / "r")
    except InputError:
        assert "ledger" not in file.name
    else:
        assert any("damaged" in text for text in findings.unobserved)
        assert {i.causes[0].cause for i in findings.incidents} <= {"cpu_contention", "unknown"}


NOW_NS = 1000 * SECOND
INSTANTS = st.sampled_from([-(2**63), -1, 0, 1, NOW_NS - SECOND, NOW_NS - MS, NOW_NS, 2**63 - 1])
FLOATS = st.sampled_from([0, -1, 1, 5000, 8e4, 3e38, float("inf"), float("nan")])
NAMES = st.sampled_from(
    [0, 1, _ring.FIRST | 1, _ring.OPEN | 1, _ring.IMPORT, _ring.COMPILING, 0xFFFF]
)
TIDS, PACES = st.sampled_from([0, JOB, 2**32 - 1]), st.sampled_from([0, 1, 0xFFFF])
SLOTS = st.tuples(INSTANTS, INSTANTS, FLOATS, FLOATS, TIDS, NAMES, PACES)


@EFFORT
@given(
    runs=st.lists(st.tuples(SLOTS, st.sampled_from([1, 12])), max_size=8),
    name=st.binary(max_size=200),
)
def test_a_tenant_may_write_anything_into_its_ring(runs, name):
    sink, live, number = Sink(), Live(), 0
    sink.note(Task(0, JOB, JOB, "job", "job", inner_tid=JOB, is_target=True))
    fd = os.memfd_create("ring")
    os.ftruncate(fd, _ring.RING_BYTES)
    os.pwrite(fd, name, _ring.HEADER_BYTES + _ring.NAME_BYTES)
    reader = RingReader(fd, JOB, sink, 0)
    try:
        for slot, count in runs:
            for number in range(number + 1, number + count + 1):  # noqa: B020
                data = _ring.SLOT.pack(number, *slot, number)
                os.pwrite(fd, data, _ring.SLOTS_AT + number * _ring.SLOT.size)
            os.pwrite(fd, struct.pack("<q", number), _ring.HEAD * 8)
            reader.poll(NOW_NS)
            sink.add_row("clock", NOW_NS, NOW_NS)
            live.add(NOW_NS, chunk := sink.take())
            assert set(chunk["spans"]["pid"]) <= {JOB}
            assert (chunk["spans"]["start_ns"] <= chunk["spans"]["end_ns"]).all()
        for update in live.updates(NOW_NS, is_last=True):
            json.dumps(update.to_dict(), allow_nan=False)
    finally:
        reader.close()


@EFFORT
@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.lists(st.integers(1, 10**8), min_size=1, max_size=4)),
        min_size=1,
    )
)
def test_stored_slices_still_touch_and_add_up(slices):
    rows, now_ns = [], dict.fromkeys((1, 2, 3), SECOND + 123)
    for tid, parts in slices:
        start_ns, now_ns[tid] = now_ns[tid], now_ns[tid] + sum(parts)
        rows += [(start_ns, now_ns[tid], ns, tid, ns, ns % 7, ns % 5) for ns in parts]
    rows, packer = np.array(rows, LEDGER), packing.Packer()
    half = sum(len(parts) for _, parts in slices[: len(slices) // 2])
    batches = [packer.pack(part) for part in np.split(rows, [half]) if len(part)]
    packed = np.concatenate(batches)
    columns = {name: packed[name] for name in packed.dtype.names}
    read = packing.Unpacker(None, 0).unpack(columns, list(map(len, batches)))
    for tid in now_ns:
        own, written = read[read["tid"] == tid], rows[rows["tid"] == tid]
        assert own["dur_ns"].sum() == now_ns[tid] // 1000 * 1000 - SECOND
        assert (np.abs(own["dur_ns"] - written["dur_ns"]) < 1000).all()
        assert all((own[name] == written[name]).all() for name in ("who", "what", "state"))
        assert set(own["start_ns"]) <= {SECOND, *own["end_ns"]}


@EFFORT
@given(st.sampled_from([2, 30, 900]), st.integers(0, 299), st.integers(3, 500), st.integers(0, 99))
def test_the_detector_finds_any_clear_stall_and_nothing_else(usual_ms, at, times, seed):
    dur_ns = usual_ms * MS * np.random.default_rng(seed).uniform(0.95, 1.05, 300)
    dur_ns[at] += (stall_ns := max(times * usual_ms * MS, 3 * MIN_EXCESS_NS))
    end_ns = np.cumsum(dur_ns)
    found = detect(table(SPANS, 300, start_ns=end_ns - dur_ns, end_ns=end_ns, size=np.nan), dur_ns)
    (rows,) = found.incidents
    assert at in rows
    assert (dur_ns - found.expected_ns)[rows].sum() == pytest.approx(stall_ns, rel=0.1)


def bomb():
    packer = zlib.compressobj(wbits=31)
    return b"".join(packer.compress(bytes(10**6)) for _ in range(30)) + packer.flush()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: bytes(3_000_000), "over the limit"),
        (lambda: gzip.compress(b"start,end\n" + b"\n" * 10**6), "over the limit"),
        (bomb, "over the limit"),
        (lambda: gzip.compress(bomb()), "over the limit"),
        (lambda: b'{"traceEvents": ' + b"[" * 10**5, "nested too deeply"),
        (lambda: b'{"a": ' * 10**5 + b"\n{}", "not a JSON object"),
        (lambda: b"start,end\n" + b"1" * 10**6 + b",2\n", "field larger than"),
    ],
)
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(raw, "MAX_BYTES", 2_000_000)
    monkeypatch.setattr(raw, "MAX_LINES", 100_000)
    (tmp_path / "f").write_bytes(content())
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(latency=tmp_path / "f")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("gpu", "clocks.sm\n1400\n1e60\n1400\n", "no GPU reports"),
        ("latency", "timestamp,latency_ms\n" + "1800000000,5\n" * 2 + "1e300,5\n", "not a Unix"),
        ("latency", "timestamp,latency_s\n1800000000,1e300\n1800000001,5\n", "line 2"),
    ],
)
def test_an_absurd_number_is_refused(tmp_path, option, text, message):
    (tmp_path / "f").write_text(text)
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(**{option: tmp_path / "f"})
