"""Findings as one HTML file that opens offline."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from tailcause.model.causes import CAUSES
from tailcause.model.findings import Comparison, Findings, Hang
from tailcause.model.profiles import Difference
from tailcause.model.result import Result
from tailcause.model.units import counted
from tailcause.report import changes, decay, profiles, summary, terminal
from tailcause.report.charts import Charts
from tailcause.report.findings import incident_id
from tailcause.report.html import charts, distributions, flames, heat, ledgers, opening, words
from tailcause.report.html.times import Times
from tailcause.report.page import plain

_MAX_INCIDENTS, _MAX_STRAGGLERS, _MAX_COSTS = 300, 32, 12
_MAX_FLAMES, _MAX_CHANGES, _MAX_HANGS = 30, 50, 4
_WRAP_CHARS = 16
_OWN_SCRIPTS = ("reading.js", "gestures.js", "charts.js", "heat.js", "page.js")
_STYLES = ("vendor/uPlot.min.css", "page.css")


def render(findings: Findings, jobs: Sequence[Charts], result: Result | None) -> str:
    result = result or Result()
    grid, shown = result.grid, distributions.shown(findings, result)
    worst = summary.worst_first(findings.incidents)
    listed = worst[:_MAX_INCIDENTS]
    times = Times(findings, jobs)
    by_id = {key: ledger for drawn in jobs for key, ledger in drawn.ledgers.items()}
    # Only some ranks have charts.
    by_id |= {incident_id(one): one.states for one in result.slowdowns if one.states}
    late = {one.rank: one.states for one in result.late_ranks if one.states}
    told = decay.worst_hangs(findings)
    stragglers = [one for one in findings.stragglers if not decay.is_of_hang(one, told)]
    costs = summary.costs(worst)
    total_ms = sum(cost.excess_ms for cost in costs)
    return _template("page.html").render(
        distributions=shown,
        singles=distributions.singles(result),
        findings=findings,
        registry=CAUSES,
        points=opening.points(findings, times),
        times=times,
        hosts=sorted({one.host for one in worst if one.host} | {p.host for p in jobs if p.host}),
        stragglers=stragglers[:_MAX_STRAGGLERS],
        more_stragglers=len(stragglers[_MAX_STRAGGLERS:]),
        costs=[cost for cost in costs if cost.excess_ms > total_ms / 200][:_MAX_COSTS],
        total_ms=total_ms,
        are_serial=summary.are_serial(worst),
        overall=ledgers.overall(worst, by_id),
        incidents=listed,
        ledgers={one.id: ledgers.rows(by_id[one.id]) for one in listed if one.id in by_id},
        flames={
            one.id: flames.of_spans(by_id[one.id]) for one in worst[:_MAX_FLAMES] if one.id in by_id
        },
        late={
            one.rank: (ledgers.rows(late[one.rank]), flames.of_spans(late[one.rank], "A late step"))
            for one in stragglers[:_MAX_STRAGGLERS]
            if one.rank in late
        },
        hangs=[(one, flames.of_hang(one)) for one in _worst_hangs(findings)],
        data={
            "is_relative": times.is_relative,
            "heat": None if grid is None else heat.pooled(grid, findings.stragglers),
            **charts.data(worst, len(listed), jobs, times.origin_s),
        },
        **_script("vendor/uPlot.iife.min.js", *_OWN_SCRIPTS),
        style="\n".join(map(_asset, _STYLES)),
        licence=_asset("vendor/LICENSE"),
    )


def render_comparison(
    comparison: Comparison, differences: Sequence[Difference], titles: tuple[str, str]
) -> str:
    every = zip(comparison.changes, differences, strict=True)
    pairs = sorted(every, key=lambda pair: changes.worst_first(pair[0]))[:_MAX_CHANGES]
    return _template("comparison.html").render(
        comparison=comparison,
        titles=titles,
        rows=[(change, distributions.side_by_side(found)) for change, found in pairs],
        style=_asset("page.css"),
        **_script("reading.js"),
    )


def _worst_hangs(findings: Findings) -> list[Hang]:
    return sorted(findings.hangs, key=lambda x: (x.recovered, -(x.seconds or 0)))[:_MAX_HANGS]


def _script(*names: str) -> dict[str, str]:
    """With the hash by which the page's policy lets it run."""
    text = "\n".join(map(_asset, names))
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"script": text, "script_hash": digest}


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _breakable(name: str) -> Markup:
    """A long route or path then wraps at a slash, and not inside a word."""
    return (
        Markup("/<wbr>").join(plain(name).split("/")) if name[_WRAP_CHARS:] else escape(plain(name))
    )


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping lets control and bidirectional characters through. Markup is a subclass.
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"ms": words.ms, "counted": counted, "cause": words.cause_text}
    environment.filters |= {"name": _breakable, "seconds": words.seconds}
    environment.globals |= {"words": words, "summary": summary, "terminal": terminal}
    environment.globals |= {"profiles": profiles, "changes": changes, "decay": decay}
    return environment.get_template(name)
