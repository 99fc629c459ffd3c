"""`tailcause export`."""

import shutil
from pathlib import Path

from tailcause._api import inputs
from tailcause._api.analysis import Request, analyse
from tailcause._api.fleet import Report
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings


def _findings(recording: Path, report: Report) -> Findings:
    try:
        return analyse(Request([recording]), report).findings
    except InputError:  # with no spans there is still a ledger to export
        return Findings(spans=0)


def _require_new(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise InputError(f"{output} already exists; choose another path or remove it.")


def perfetto(recording: Path, output: Path, report: Report) -> None:
    from tailcause.report import perfetto

    nodes = inputs.nodes([recording])[0]
    if len(nodes) > 1:
        paths = units.some([str(node.parts[0]) for node in nodes], 2)
        raise InputError(f"A trace shows one collector's recording; give one of {paths}.")
    _require_new(output)
    try:
        perfetto.write(nodes[0].load(), _findings(recording, report), output)
    except OSError as error:
        raise InputError(
            f"Cannot write {output} ({error.strerror}); choose another path."
        ) from None


def parquet(recording: Path, output: Path, report: Report) -> None:
    from tailcause.report.parquet import Warehouse

    nodes = inputs.nodes([recording])[0]
    _require_new(output)
    try:
        output.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {output} ({error.strerror}); choose another path."
        ) from None
    try:
        with Warehouse(output) as warehouse:
            warehouse.add_findings(_findings(recording, report))
            for number, node in enumerate(nodes, 1):
                report(f"Writing {number} of {len(nodes)} recordings...")
                warehouse.add(node.load())
    except OSError as error:
        shutil.rmtree(output, ignore_errors=True)
        raise InputError(f"Writing {output} failed ({error}); choose another disk.") from None
