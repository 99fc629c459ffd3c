"""Says what a file is, when it is no log of spans, and how to get one."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tailcause.importers.known.proxies import COMMON_LOG
from tailcause.importers.raw import File
from tailcause.model.errors import InputError

RUN = "start the job with `tailcause run -- COMMAND`, which times each step"
BENCHMARK = "Serving Benchmark Result"
_HEAD_CHARS = 100_000
_TOTALS = "has only a summary, not the time of each request; "
_BINARY = {
    b"PK\x03\x04": "a spreadsheet, checkpoint or zip archive; save the table as CSV, or unzip it",
    b"\xd0\xcf": "a spreadsheet; save the table as CSV",
    b"NVIDIA Tegra Profiler": "an Nsight Systems report; convert it: `nsys export --type sqlite`",
    b":W&B": "a Weights & Biases run; export its history as CSV, with _step and _timestamp",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; decompress it with `zstd -d`",
    b"\xfd7zXZ": "it is compressed with xz; decompress it with `xz -d`",
    b"BZh9": "it is compressed with bzip2; decompress it with `bzip2 -d`",
}
_CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")
_SMI = re.compile(
    r"(?m)\A[^\n]*(power\.draw|utilization\.gpu|clocks\.)|^# ?(Date +)?(Time +)?gpu +(pwr|sm) "
    r"|^[^=\n]*, [\d.]+ (MiB|MHz), "
)
_KINDS = {
    r"(?m)^# (HELP|TYPE) \w": "is a single Prometheus scrape, which has only totals; record the "
    "server's metrics over time with `tailcause record --scrape URL`",
    r'"resultType"\s*:': "has samples of a metric from Prometheus, and no requests; record the "
    "server with `tailcause record --scrape URL`, or use its access log",
    r'(?m)"log_history"\s*:|^\{\'loss\': ': "is from Hugging Face's Trainer, and has no step "
    "times, only totals; use the job's output with its progress bar, or its TensorBoard events "
    f"file, or {RUN}",
    r"(?m)^s:\d+ trl:": "is llm.c's main.log, which has no times; use its standard output instead",
    r'"(median_e2e_latency_ms|server_info)"\s*:|Backend: +sglang': _TOTALS
    + "run sglang.bench_serving with --output-details, and use the file that it writes",
    rf'"(mean_ttft_ms|num_prompts)"\s*:|{BENCHMARK}': _TOTALS
    + "run `vllm bench serve` with --save-result --save-detailed",
    r'"results_(end_to_end_latency|ttft)_s': _TOTALS + "use LLMPerf's *_individual_responses.json",
    r'"request_latency"\s*:\s*\{\s*"unit"|(?m:^Metric,avg,)': _TOTALS
    + "use AIPerf's profile_export.jsonl",
    r'"root_group"\s*:|http_req_duration\.{3}': _TOTALS + "run k6 with --out csv=FILE",
    r'(?m)^Label,# Samples,|^summary [+=] |"meanResTime"': _TOTALS + "run jmeter with -l FILE.jtl",
    r"Response time histogram:": _TOTALS + "run hey with -o csv",
    r"type_: generative_benchmark|(?m:^benchmarks:)": "is GuideLLM's YAML; use its JSON report",
    r"<testResults|Number of samples in transaction|,Thread Group \d+-\d+,": "is from JMeter, but "
    "its times cannot be read; in user.properties, set jmeter.save.saveservice.output_format=csv, "
    ".print_field_names=true, .time=true and .timestamp_format=ms, and run the test again",
    COMMON_LOG: "is an access log that does not say how long each request took; add "
    "rt=$request_time to nginx's log_format, or use Envoy's or Traefik's default or JSON format",
    r"elapsed time per iteration": "looks like Megatron's log, but has no complete iteration "
    "line; use the job's output as it was printed",
}
_STATISTIC = re.compile(r"(?:^|_)(mean|avg|average|median|p50|p9\d+|9\d)(?:_|$)")


class IsGpuLog(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} has GPU readings, not step or request times; pass it to `tailcause diagnose` "
            "without an option, or with --gpu."
        )


def check_text(file: File, head: str) -> None:
    if not (head := head[:_HEAD_CHARS]).strip():
        raise InputError(f"{file.path} is empty; check that the log was written to this path.")
    what = next((text for mark, text in _BINARY.items() if file.start.startswith(mark)), None)
    if what or len(_CONTROL.findall(head)) > len(head) / 50:
        what = what or "its format is unknown; use a log in text, CSV, JSON or Parquet"
        raise InputError(f"{file.path} is a binary file: {what}.")


def check_kind(path: Path, text: str) -> None:
    head = text[:_HEAD_CHARS]
    for pattern, problem in _KINDS.items():
        if re.search(pattern, head):
            raise InputError(f"{path} {problem}.")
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


def are_statistics(names: Collection[str]) -> bool:
    return len({found[1] for found in map(_STATISTIC.search, names) if found}) > 1


def only_losses(path: Path) -> InputError:
    return InputError(f"{path} has losses, but no times; log a timestamp with each, or {RUN}.")
