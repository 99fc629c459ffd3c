"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
NoEbpf = Annotated[
    bool, Option("--no-ebpf", help="Do not use eBPF; read only /proc and cgroup files.")
]
NoPaths = Annotated[
    bool,
    Option(
        "--no-paths", help="Leave out paths and addresses, so that the recording can be shared."
    ),
]
AllDetail = Annotated[
    bool, Option("--all-detail", help="Collect and keep full detail, with more overhead.")
]
SloMs = Annotated[
    float,
    Option(
        min=0, metavar="MS", help="Hide incidents in which no step or request took longer than MS."
    ),
]
MinLossMs = Annotated[
    float | None,
    Option(min=0, metavar="MS", help="Hide incidents that lost less than MS in total."),
]
Since = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Ignore data before TIME: 02:10, a date, +90 (seconds from the start) or -10m (from "
        "the end).",
    ),
]
Until = Annotated[str | None, Option(metavar="TIME", help="Ignore data after TIME.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="Say which column of a log holds what, as in duration=took_ms or gpu_clock=mhz.",
    ),
]
Unit = Annotated[str | None, Option(metavar="s|ms|us|ns", help="The unit of a log's durations.")]
DateOrder = Annotated[
    str | None, Option(metavar="dmy|mdy", help="Whether 01/02/2026 has the day or the month first.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report to FILE.")]
Pids = Annotated[
    list[int] | None,
    Option("--pid", metavar="PID", help="Target this process and its descendants."),
]
Cgroups = Annotated[
    list[str] | None, Option(metavar="PATH", help="Target this cgroup and its child cgroups.")
]
OtlpHttp = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over HTTP.")
]
OtlpGrpc = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over gRPC.")
]
Scrape = Annotated[
    str | None, Option(metavar="URL", help="Scrape a server's Prometheus metrics from URL.")
]
ScrapeMetric = Annotated[
    str | None,
    Option(metavar="NAME", help="The latency histogram to scrape, if it is not detected."),
]
