"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
NoEbpf = Annotated[bool, Option("--no-ebpf", help="Use only /proc and cgroup files.")]
NoPaths = Annotated[
    bool, Option("--no-paths", help="Leave out paths and addresses, for a recording to share.")
]
AllDetail = Annotated[
    bool, Option("--all-detail", help="Collect and keep everything, at a higher cost.")
]
SloMs = Annotated[
    float, Option(min=0, metavar="MS", help="Hide incidents in which no span took longer.")
]
MinLossMs = Annotated[
    float | None,
    Option(min=0, metavar="MS", help="Hide incidents that lost less than this in all."),
]
Since = Annotated[
    str | None, Option(metavar="TIME", help="Only from then: 02:10, a date, +90 s in, or -10m.")
]
Until = Annotated[str | None, Option(metavar="TIME", help="Only until then.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="Name a log's column, as in duration=took_ms or gpu_clock=mhz.",
    ),
]
Unit = Annotated[str | None, Option(metavar="s|ms|us|ns", help="The unit of a log's durations.")]
DateOrder = Annotated[
    str | None, Option(metavar="dmy|mdy", help="Whether 01/02/2026 has the day or the month first.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write a report.")]
Pids = Annotated[
    list[int] | None, Option("--pid", metavar="PID", help="A process, with its descendants.")
]
Cgroups = Annotated[list[str] | None, Option(metavar="PATH", help="A cgroup, with those below it.")]
OtlpHttp = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over HTTP.")
]
OtlpGrpc = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over gRPC.")
]
Scrape = Annotated[str | None, Option(metavar="URL", help="A server's Prometheus metrics.")]
ScrapeMetric = Annotated[
    str | None, Option(metavar="NAME", help="Its latency histogram, if that is not recognised.")
]
