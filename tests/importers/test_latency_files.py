import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailcause import InputError
from tailcause.importers import latency, raw
from tailcause.importers.values import Hints

T0 = 1_800_000_000  # 2027-01-15 08:00:00 UTC
EXPECTED_MS = [(0, 250), (1000, 1500)]
CLEAN = f"start,end\n{T0},{T0}.25\n{T0 + 1},{T0 + 1}.5\n"


def read(tmp_path, content, **hints):
    path = tmp_path / "steps.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return latency.read(path, Hints(**hints))


def times_ms(log):
    return [
        tuple(round((int(span[edge]) - T0 * 10**9) / 1e6) for edge in ("start_ns", "end_ns"))
        for span in log.spans
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        f"start,duration\n{T0},0.25\n{T0 + 1},0.5",
        f"timestamp,latency_ms\n{T0}.25,250\n{T0 + 1}.5,500\n",
        f"Timestamp\tLatency (us)\n{T0}250\t250000\n{T0 + 1}500\t500000\n",
        f"start,end\n{T0}000000000,{T0}250000000\n{T0 + 1}000000000,{T0 + 1}500000000\n",
        "start,end\n2027-01-15T08:00:00Z,2027-01-15T08:00:00.25Z\n2027-01-15 "
        "09:00:01+01:00,2027-01-15 09:00:01.5+01:00\n",
        f'{{"start": {T0}, "duration": 0.25}}\n{{"duration": 0.5, "start": {T0 + 1}}}\n{{"sta',
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Last night's run\n\n" + CLEAN.replace("25\n", "25\n\nstart,end\n"),
        CLEAN + f"{T0 + 2},18",
        CLEAN + f"{T0 + 2},[N/A]\n",
        CLEAN + "\nTotal,0.75\n",
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_every_form_gives_the_same_spans(tmp_path, content):
    assert times_ms(read(tmp_path, content)) == EXPECTED_MS


@pytest.mark.parametrize(("order", "days"), [("dmy", 17), ("mdy", -13)])
def test_an_option_settles_day_and_month(tmp_path, order, days):
    log = read(tmp_path, "start,duration\n01/02/2027 08:00:00Z,1\n", date_order=order)
    assert times_ms(log)[0][0] == days * 86_400_000


def test_a_total_closes_a_table_but_may_be_a_name_further_up(tmp_path):
    assert read(tmp_path, "name,latency_ms\na,1\nb,2\nTotal,3\n").names == ["a", "b"]
    assert read(tmp_path, "name,latency_ms\ntotal,1\nb,2\n").names == ["total", "b"]


def test_a_table_below_a_title_is_not_taken_for_lines_with_steps(tmp_path):
    rows = "".join(f"2027-01-15 08:00:{n}0Z,250,step {n}\n" for n in range(6))
    assert times_ms(read(tmp_path, f"Run 4\nstart,duration_ms,name\n{rows}"))[0] == (0, 250)


def test_operations_are_names(tmp_path):
    assert read(tmp_path, "operation,latency_ms\nget,1\nput,90\n").names == ["get", "put"]


def test_an_offset_with_a_unit_is_a_start(tmp_path):
    log = read(tmp_path, "offset_ms,latency_ms\n0,250\n1000,500\n", start_time=str(T0))
    assert times_ms(log) == EXPECTED_MS


def test_any_lines_give_requests_once_their_duration_is_named(tmp_path):
    text = "".join(f"2027-01-15T08:00:0{n}.5Z served id=a took=250ms\nidle\n" for n in range(3))
    with pytest.raises(InputError, match="--column duration=took"):
        read(tmp_path, text)
    assert times_ms(read(tmp_path, text, columns={"duration": "took"}))[2] == (2250, 2500)


def test_syslogs_times_of_day_space_the_rows(tmp_path):
    stamps = ("Jan 14 23:59:58", "Jan 14 23:59:59", "Jan 15 00:00:09")
    text = "".join(f"{stamp} db postgres[7]: LOG:  duration: 250 ms\n" for stamp in stamps)
    log = read(tmp_path, text, columns={"duration": "duration"}, start_time=str(T0))
    assert times_ms(log) == [(0, 250), (1000, 1250), (11_000, 11_250)]


def test_no_result_depends_on_where_a_block_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_CHARS", 100)
    rows = [f"{day:02}/01/2027 08:00:00Z,250,{1 if day < 9 else 0}\n" for day in range(2, 16)]
    log = read(tmp_path, "".join(["start,duration_ms,status\n", *rows]))
    assert (times_ms(log)[-1], log.spans["failed"].sum()) == ((0, 250), 7)


@pytest.mark.parametrize("odd", ["2027-01-15 09:00:07+01:00", "15 Jan 2027 08:00:07 UTC"])
def test_dates_may_be_spelled_otherwise_in_one_block(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(raw, "BLOCK_CHARS", 100)
    stamps = [odd if n == 7 else f"2027-01-15T08:00:{n:02}.000000001Z" for n in range(20)]
    log = read(tmp_path, "start,duration_ms\n" + "".join(f"{x},250\n" for x in stamps))
    assert times_ms(log) == [(1000 * n, 1000 * n + 250) for n in range(20)]


def test_parquet(tmp_path):
    start = pa.array([T0 * 1000, T0 * 1000 + 1000], pa.timestamp("ms", "UTC"))
    pq.write_table(
        pa.table({"start": start, "duration": pa.array([250, 500], pa.duration("ms"))}),
        tmp_path / "p",
    )
    assert times_ms(latency.read(tmp_path / "p", Hints())) == EXPECTED_MS


def test_optional_columns(tmp_path):
    log = read(tmp_path, f"name,pid,tid,size,start,duration\neval,5,6,32,{T0},1\n,,,,{T0},1\n")
    assert log.names == ["eval", "steps"]
    assert log.spans[["name", "pid", "tid"]].tolist() == [(0, 5, 6), (1, 0, 0)]
    assert log.spans["size"][0] == 32


def test_options_settle_what_the_file_does_not_say(tmp_path):
    content = "when,took\n2027-01-15 17:00:00,250\n2027-01-15 17:00:01,500\n"
    log = read(
        tmp_path,
        content,
        columns={"start": "when", "duration": "took"},
        unit="ms",
        timezone="Asia/Tokyo",
    )
    assert times_ms(log) == EXPECTED_MS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (f'start,name,duration\n{T0},"a\n\nb",1\n{T0},c,x\n', "line 5: duration is 'x'"),
        ("start,end\n", "no rows"),
        ("a,b\n1,2\n", "--column"),
        (f"start;duration;pid\n{T0};1;4.312\n", "whole number"),
        (f'{{"start": {T0}, "duration": 1}}\n{{"start": 1,}}\n', "line 2: this is not a JSON"),
        (f"timestamp,latency\n{T0},5\n", "--unit"),
        ("start,end\n0.5,0.7\n", "line 2: start is '0.5', which is not a Unix time"),
        (f"start,duration\n{T0},1\n{T0},fast\n", "line 3: duration is 'fast'"),
        (
            f"start,duration\n{T0},-1\n",
            "line 2: duration is '-1', but a duration cannot be negative",
        ),
        (f"start,end\n{T0},{T0 - 1}\n", "ends before it starts"),
        (f'timestamp,latency_ms\n{T0},"1,234"\n{T0},12\n', "decimals or thousands"),
        ("start,duration\n01/02/2027 08:00:00,1\n", "--date-order.*ISO 8601"),
        (f'start,duration\n{T0},1\n"{T0},1\n{T0},1\n', "line 3: a quote is not closed"),
        (f"start,duration\n{T0},1\n{T0},1,5\n", "line 3: there are 3 cells"),
        (f"start,latency (\u00b5s)\n{T0},1\n".encode("cp1252"), "--column"),
        ("elapsed_s\n" + "\n".join(map(str, range(1, 40))), "only grows; add --column elapsed="),
    ],
)
def test_ambiguity_is_an_error_that_names_the_fix(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)
