"""Says what a file is, when it is no log of spans, and how to get one."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tailcause.importers.known.proxies import COMMON_LOG
from tailcause.importers.sheet import Skip, merged
from tailcause.model.errors import InputError

_HEAD_CHARS = 100_000
_TOTALS = "has only a summary; "
_RUN = "start the job with `tailcause run -- COMMAND`, which times each step"
_BINARY = {
    b"PK\x03\x04": "a workbook, a checkpoint or an archive; save the table as CSV, or unpack it",
    b"\xd0\xcf": "a workbook; save the table as CSV",
    b"NVIDIA Tegra Profiler": "Nsight Systems' report; give what `nsys export --type sqlite` makes",
    b":W&B": "Weights & Biases' own; export the run's history as CSV, with _step and _timestamp",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it",
    b"\xfd7zXZ": "packed with xz; unpack it",
    b"BZh9": "packed with bzip2; unpack it",
}
_CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")
_SMI = re.compile(
    r"(?m)\A[^\n]*(power\.draw|utilization\.gpu|clocks\.)|^# ?(Date +)?(Time +)?gpu +(pwr|sm) "
    r"|^[^=\n]*, [\d.]+ (MiB|MHz), "
)
BENCHMARK = "Serving Benchmark Result"
_KINDS = {
    r"(?m)^# (HELP|TYPE) \w": "is one scrape of a server's metrics, which has only totals; "
    "record them over time with `tailcause record --scrape URL`",
    r'"resultType"\s*:': "has samples of a metric from Prometheus, and no requests; record the "
    "server with `tailcause record --scrape URL`, or give its access log",
    r'(?m)"log_history"\s*:|^\{\'loss\': ': "is from Hugging Face's Trainer, and has no step "
    "times: its runtimes are totals; give its output with the progress bar, or its TensorBoard "
    f"events, or {_RUN}",
    r"(?m)^s:\d+ trl:": "is llm.c's main.log, which has no times; give its standard output",
    r'"(median_e2e_latency_ms|server_info)"\s*:|Backend: +sglang': _TOTALS
    + "run sglang.bench_serving with --output-details, and give the file that it writes",
    rf'"(mean_ttft_ms|num_prompts)"\s*:|{BENCHMARK}': _TOTALS
    + "run vllm bench serve with --save-result --save-detailed",
    r'"results_(end_to_end_latency|ttft)_s': _TOTALS + "give LLMPerf's *_individual_responses.json",
    r'"request_latency"\s*:\s*\{\s*"unit"|(?m:^Metric,avg,)': _TOTALS
    + "give AIPerf's profile_export.jsonl",
    r'"root_group"\s*:|http_req_duration\.{3}': _TOTALS + "run k6 with --out csv=FILE",
    r"(?m)^Label,# Samples,|^summary [+=] |\"meanResTime\"": _TOTALS
    + "run jmeter with -l FILE.jtl",
    r"Response time histogram:": _TOTALS + "run hey with -o csv",
    r"type_: generative_benchmark|(?m:^benchmarks:)": "is GuideLLM's YAML; give its JSON report",
    r"<testResults|Number of samples in transaction|,Thread Group \d+-\d+,": "is from JMeter, with "
    "no times that can be told; run it with -Jjmeter.save.saveservice.output_format=csv, and set "
    "its print_field_names and time to true and its timestamp_format to ms",
    COMMON_LOG: "is an access log with no request times that can be told; add rt=$request_time to "
    "nginx's log_format, or use Envoy's or Traefik's default or JSON format",
    r"elapsed time per iteration": "has no whole iteration line; give Megatron's own output",
}
_STATISTIC = re.compile(r"(?:^|_)(mean|avg|average|median|p50|p9\d+|9\d)(?:_|$)")
_TIME = re.compile(r"time|latency|took|dur|elapsed|cost|sec|(^|_)(ms|s|us|ns)($|_)")


class IsGpuLog(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is a log of GPUs; give it with --gpu, or with no flag.")


def check_binary(path: Path, start: bytes, head: str) -> None:
    what = next((text for mark, text in _BINARY.items() if start.startswith(mark)), None)
    if what:
        raise InputError(f"{path} is a binary file: {what}.")
    if len(_CONTROL.findall(head[:_HEAD_CHARS])) > len(head[:_HEAD_CHARS]) / 50:
        raise InputError(
            f"{path} is a binary file of no known kind; give a log as text, CSV, JSON or Parquet."
        )


def check_kind(path: Path, text: str) -> None:
    for pattern, problem in _KINDS.items():
        if re.search(pattern, text[:_HEAD_CHARS]):
            raise InputError(f"{path} {problem}.")
    head = text[:_HEAD_CHARS]
    # A job may print nvidia-smi's table once, among its own lines.
    if _SMI.search(head) or (" GPU-Util " in head and "loss" not in head.lower()):
        raise IsGpuLog(path)


@contextmanager
def or_kind(path: Path, text: str) -> Iterator[None]:
    """A known kind of file has a better refusal than the one raised inside."""
    try:
        yield
    except InputError:
        check_kind(path, text)
        raise


def is_time(name: str) -> bool:
    return bool(_TIME.search(name))


def are_statistics(names: Collection[str]) -> bool:
    return len({found[1] for found in map(_STATISTIC.search, names) if found}) > 1


def no_rows(path: Path, title: str, skips: Collection[Skip]) -> InputError:
    skipped = ", ".join(f"{one.rows:,} {one.why}" for one in merged(skips))
    return InputError(
        f"{path} has no rows with times, read as {title}{skipped and f' (skipped: {skipped})'}; "
        "check that it is the whole file, of a run that saved its steps or requests."
    )


def no_columns(path: Path, names: Collection[str]) -> InputError:
    """For a table."""
    names = [name for name in names if name]
    if are_statistics(names):
        return InputError(
            f"{path} has means or percentiles, and no single steps or requests; have its tool save "
            "a row for each, or start the job or server with `tailcause run -- COMMAND`."
        )
    if any(re.search("loss", x) for x in names) and not any(map(is_time, names)):
        return InputError(f"{path} has losses, but no times; log time.time() with each, or {_RUN}.")
    return InputError(
        f"{path} needs the columns start,end or start,duration or timestamp,latency_ms, and has "
        f"{', '.join(names)[:300]}; if each row is one step or request, name them with --column, "
        "as in --column duration=took_ms --column start=began."
    )


def no_fields(path: Path, times: dict[str, bool], has_losses: bool) -> InputError:
    """For a text, whose lines have those times. Each says whether it is a running total."""
    if options := [f"{'elapsed' if times[name] else 'duration'}={name}" for name in times]:
        return InputError(
            f"{path} is no known log; if one of these times its steps or requests, give it: "
            f"--column {' or --column '.join(options[:6])}. Or {_RUN}."
        )
    if has_losses:
        return InputError(f"{path} has losses, but no times; print the date with each, or {_RUN}.")
    return InputError(
        f"{path} is no table with headings, and its lines have no steps or requests with times; "
        f"give CSV with headings such as start,duration_ms, or {_RUN}."
    )
