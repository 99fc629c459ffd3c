"""`tailcause export`."""

import shutil
from contextlib import closing
from pathlib import Path

from tailcause.analysis.breakdown.job import Job
from tailcause.model import units
from tailcause.model.errors import InputError, as_input_error
from tailcause.model.findings import Findings
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import JobId
from tailcause.pipeline import inputs
from tailcause.pipeline.files import Report, Request, diagnose
from tailcause.store import owner


def _findings(recording: Path, report: Report) -> Findings:
    try:
        return diagnose(Request([recording]), report).findings
    except InputError:  # with no spans there is still a ledger to export
        return Findings(spans=0)


def _whole(recording: inputs.Recording) -> Telemetry:
    """With the spans that were inferred, if any were."""
    job = Job(recording.open(), JobId())
    tables = Telemetry.join([job.store.read()]).tables
    return Telemetry(tables | {"spans": job.outline["spans"]}, job.outline.notes)


def _require_new(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists; choose another path or remove it.")


def perfetto(recording: Path, output: Path, report: Report) -> None:
    from tailcause.report import perfetto

    nodes = inputs.recordings([recording])[0]
    if len(nodes) > 1:
        paths = units.some([str(node.parts[0]) for node in nodes], 2)
        raise InputError(f"A Perfetto trace can hold only one recording; give one of {paths}.")
    _require_new(output)
    perfetto.write(_whole(nodes[0]), _findings(recording, report), output)


def parquet(recording: Path, output: Path, report: Report) -> None:
    from tailcause.report.parquet import Warehouse

    nodes = inputs.recordings([recording])[0]
    _require_new(output)
    with as_input_error(f"Cannot create {output}"):
        owner.new_folder(output)
        folder = owner.Pinned(output)
    try:
        with closing(folder), Warehouse(folder.path) as warehouse:
            warehouse.add_findings(_findings(recording, report))
            for number, node in enumerate(nodes, 1):
                report(f"Writing {number} of {len(nodes)} recordings...")
                warehouse.add(_whole(node))
    except OSError as error:
        shutil.rmtree(output, ignore_errors=True)
        raise InputError(f"Writing {output} failed ({error}); choose another disk.") from None
