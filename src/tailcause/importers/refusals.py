"""Says what a file is, when it is no log of spans, and how to get one."""

import re
from collections.abc import Iterable
from pathlib import Path

from tailcause.importers.known.proxies import COMMON_LOG
from tailcause.model.errors import InputError

_HEAD_CHARS = 50_000
_TOTALS = "has only a summary; "
_KINDS = {
    r"(?m)^# (HELP|TYPE) \w": "is one scrape of a server's metrics, which has only totals; "
    "record them over time with `tailcause record --scrape URL`",
    r'"resultType"\s*:': "has samples of a metric from Prometheus, and no requests; record the "
    "server with `tailcause record --scrape URL`, or give its access log",
    r"(?m)\A[^\n]*(power\.draw|utilization\.gpu|clocks\.)|^# ?(Date +)?(Time +)?gpu +(pwr|sm) "
    r"|\d MiB, |\d MHz, ": "is from nvidia-smi; give it with --gpu",
    r'"log_history"\s*:|^\{\'loss\': ': "is from Hugging Face's Trainer, and has no step times: "
    "its runtimes are totals; start the job with `tailcause run -- COMMAND`, which times each step",
    r'"(mean_ttft_ms|num_prompts)"\s*:|Serving Benchmark Result': _TOTALS
    + "run vllm bench serve with --save-result --save-detailed",
    r'"results_(end_to_end_latency|ttft)_s': _TOTALS + "give LLMPerf's *_individual_responses.json",
    r'"request_latency"\s*:\s*\{\s*"unit"|(?m:^Metric,avg,)': _TOTALS
    + "give AIPerf's profile_export.jsonl",
    r'"root_group"\s*:|http_req_duration\.{3}': _TOTALS + "run k6 with --out csv=FILE",
    r"(?m)^Label,# Samples,|^summary [+=] |\"meanResTime\"": _TOTALS
    + "run jmeter with -l FILE.jtl",
    r"type_: generative_benchmark|(?m:^benchmarks:)": "is GuideLLM's YAML; give its JSON report",
    r"<testResults|Number of samples in transaction|,Thread Group \d+-\d+,": "is from JMeter, with "
    "no times that can be told; run it with -Jjmeter.save.saveservice.output_format=csv, and set "
    "its print_field_names and time to true and its timestamp_format to ms",
    COMMON_LOG: "is an access log with no request times that can be told; add rt=$request_time to "
    "nginx's log_format, or use Envoy's or Traefik's default or JSON format",
    r"elapsed time per iteration": "has no whole iteration line; give Megatron's own output",
    r"\A(PK\x03\x04|\xd0\xcf)": "is a workbook or an archive; save the table as CSV, or unpack it",
}


def check_kind(path: Path, text: str) -> None:
    for pattern, problem in _KINDS.items():
        if re.search(pattern, text[:_HEAD_CHARS]):
            raise InputError(f"{path} {problem}.")


def no_columns(path: Path, names: Iterable[str]) -> InputError:
    names = [name for name in names if name]
    if len(names) < 2 or sum(bool(re.match(r"\d", name)) for name in names) * 3 > len(names):
        return InputError(
            f"{path} is no table with headings, nor the log of a tool in docs/formats.md; give CSV "
            "whose first line names its columns, such as start,duration_ms."
        )
    return InputError(
        f"{path} needs the columns start,end or start,duration or timestamp,latency_ms, and has "
        f"{', '.join(names)[:300]}; if each row is one step or request, name them with --column, "
        "as in --column duration=took_ms --column start=began."
    )
