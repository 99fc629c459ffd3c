"""The lab's figures as Markdown tables, which read well in a terminal too, and as a plot."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

_TITLES = {
    "default": "Default",
    "paper": "Paper's method",
    "gpu_only": "GPU metrics alone",
    "all_detail": "With --all-detail",
    "no_ebpf": "Default, no eBPF",
}
_SECTIONS = {"real": "Real faults", "simulated": "Faults on the simulated GPU"}
_ROWS = {
    "top_1": "**Top-1, all**",
    "detected": "Detected",
    "unprivileged_causes": "Top-1 on CPU, quota, disk, GC, code",
    "alone": "Top-1, no bystander",
    "with_bystander": "Top-1, beside a bystander",
    "culprit": "Cause and culprit right",
    "site": "Cause and site right",
    "site_wrong": "Wrong, of the sites given",
    "bystander_accused": "The bystander named for any part",
    "confident": "Confidence 0.9 or more",
    "confidently_wrong": "Wrong, at confidence 0.7 or more",
}


def _cell(figure: dict[str, Any]) -> str:
    if not figure["of"]:
        return "-"
    interval = f"{abs(figure['low']) * 100:.0f}-{figure['high'] * 100:.0f}"
    return f"{figure['share']:.0%} ({figure['right']}/{figure['of']}; {interval})"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def markdown(summary: dict[str, Any]) -> str:
    methods, hardware = summary["methods"], "; ".join(summary["hardware"])
    parts = [f"Hardware: {hardware}. Cells are share (right/trials; 95% interval)."]
    for section, title in _SECTIONS.items():
        if harmless := summary[section]["harmless"]:
            figures = {_TITLES[method]: summary[section]["by_method"][method] for method in methods}
            parts += [f"### {title}", _accuracy_table(figures, harmless)]
            parts += ["Confusion: what was said instead.", _confusion_table(figures, harmless)]
    pairs, controls = summary["two_faults"], summary["controls"]
    if controls["minutes"] or pairs["harmless"] or pairs["both_lead"]["default"]["of"]:
        parts += ["### Two faults, and controls with none", _controls_table(summary)]
    if summary["spans"]:
        parts += ["### Spans, against the program's own log", _spans_table(summary["spans"])]
    if summary["evidence"]:
        rows = [["Basis", "Probes", "Clear", "Right"]]
        for x in summary["evidence"]:
            traits = ("yes" if x[key] else "no" for key in ("has_probes", "is_clear"))
            rows.append([x["basis"].value, *traits, _cell(x)])
        parts += ["### Real faults and healthy runs, by the kind of evidence", _table(rows)]
    for key, title in (
        ("bands", "As stated"),
        ("bands_set_aside", "From the other workloads alone"),
    ):
        if bands := [[x["band"], f"{x['mean']:.2f}", _cell(x)] for x in summary[key]]:
            parts += [
                f"### Confidence: {title.lower()}",
                _table([[title, "Mean", "Right"], *bands]),
            ]
    if live := summary["live"]:
        parts += ["### Live, on the real faults", _live_table(live)]
    parts += [f"Skipped: {text}" for text in sorted(set(summary["skipped"]))]
    return "\n\n".join(parts)


def _accuracy_table(by_title: dict[str, Any], harmless: dict[str, int]) -> str:
    rows, figures = [["", "Harmless", *by_title]], list(by_title.values())
    for cause, count in harmless.items():
        rows.append([cause, str(count), *(_cell(f["by_cause"][cause]) for f in figures)])
    rows += [[text, "", *(_cell(f[key]) for f in figures)] for key, text in _ROWS.items()]
    for key, text, show in (
        ("calibration", "Right at confidence", _cell),
        ("by_workload", "Top-1 on", _cell),
        ("mean_confidence", "Mean confidence at", _share),
    ):
        for name in figures[0][key]:
            rows.append([f"{text} {name}", "", *(show(f[key][name]) for f in figures)])
    return _table(rows)


def _confusion_table(by_title: dict[str, Any], causes: Iterable[str]) -> str:
    rows = [["Injected", *by_title]]
    for cause in causes:
        said = (figures["confusion"][cause].items() for figures in by_title.values())
        rows.append([cause, *(_counts(x for x in one if x[0] != cause) for one in said)])
    return _table(rows)


def _controls_table(summary: dict[str, Any]) -> str:
    pairs, controls = summary["two_faults"], summary["controls"]
    rows = [
        [""],
        [f"Two faults, both lead ({pairs['harmless']} harmless)"],
        [f"False accusations in {controls['minutes']:.1f} min"],
        ["False accusations an hour"],
        ["Incidents in those minutes"],
    ]
    for method in summary["methods"]:
        rate = controls["accusations_per_hour"][method]
        rows[0].append(_TITLES[method])
        rows[1].append(_cell(pairs["both_lead"][method]))
        rows[2].append(str(len(controls["accusations"][method])))
        rows[3].append("-" if rate is None else f"{rate:.1f}")
        rows[4].append(_counts(sorted(controls["incidents"][method].items())))
    return _table(rows)


def _counts(by_cause: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{cause} {count}" for cause, count in by_cause) or "-"


def _spans_table(agreements: list[dict[str, Any]]) -> str:
    rows = [["Program", "Seen by", "Its count", "Ours", "Its median", "Ours", "Agree"]]
    rows += [
        [
            one["program"],
            ", ".join(one["sources"]).replace("_", " ") or "-",
            *(f"{count:,}" for count in one["counts"]),
            *("-" if ms is None else f"{ms:.2f} ms" for ms in one["medians_ms"]),
            "yes" if one["agrees"] else "no",
        ]
        for one in agreements
    ]
    return _table(rows)


def _live_table(live: dict[str, Any]) -> str:
    rows = [["", "Result"]]
    tops = {"offline": "offline", "first": "live, as it opens", "final": "live, as it closes"}
    rows += [[f"Top-1, {text}", _cell(live[key])] for key, text in tops.items()]
    for key, text in (("median_s", "median"), ("p95_s", "95th percentile")):
        delay = "never" if live[key] is None else f"{live[key]:.2f} s"
        rows.append([f"Onset to the first right verdict, {text}", delay])
    return _table(rows)


def ranks_markdown(summary: dict[str, Any], clocks: tuple[str, ...]) -> str:
    rows = [["Right rank and cause first", *(f"Clocks {text}" for text in clocks)]]
    rows += [[name, *map(_cell, figures)] for name, figures in summary["right"].items()]
    head = f"Hardware: {summary['hardware']}. Harmless trials, not scored: {summary['harmless']}."
    return f"{head}\n\n{_table(rows)}"


def plot(summary: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    sections = [section for section in _SECTIONS if summary[section]["harmless"]]
    counts = [len(summary[section]["harmless"]) for section in sections]
    figure = Figure(figsize=(9, 1.5 + 0.62 * sum(counts)), layout="constrained")
    panels = figure.subplots(len(sections), squeeze=False, height_ratios=counts)[:, 0]
    for axes, section in zip(panels, sections, strict=True):
        causes = list(summary[section]["harmless"])
        for number, method in enumerate(summary["methods"]):
            by_cause = summary[section]["by_method"][method]["by_cause"].values()
            share, low, high = (
                [100 * (f[key] or 0) for f in by_cause] for key in ("share", "low", "high")
            )
            errors = [
                [abs(s - edge) for s, edge in zip(share, edges, strict=True)]
                for edges in (low, high)
            ]
            places = [row + (number - 1.5) * 0.2 for row in range(len(causes))]
            axes.barh(places, share, 0.2, xerr=errors, label=_TITLES[method], error_kw={"lw": 0.7})
        axes.set_yticks(range(len(causes)), causes)
        axes.invert_yaxis()
        axes.set(
            title=_SECTIONS[section], xlim=(0, 101), xlabel="Top-1 accuracy (%), with 95% intervals"
        )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
