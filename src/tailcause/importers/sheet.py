"""A table as any reader gives it: Arrow columns, each row's line, and what was skipped."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.model.errors import InputError
from tailcause.model.tables import Ints, Mask
from tailcause.model.units import counted

Column: TypeAlias = Any  # an Arrow array, chunked or not
CUT = "cut off"
_MAX_FIRST_LINE = 100  # a lone row before it is the whole file, and no last block
_T = TypeVar("_T")


class Skip(NamedTuple):
    """Rows that were not read. They are a loss if they may have been spans."""

    why: str
    rows: int
    first_line: int
    is_loss: bool = False


@dataclass(frozen=True)
class Sheet:
    """Its headings are made plain by `heading`. A column is built when it is first asked for."""

    path: Path
    columns: Mapping[str, Callable[[], Column]]
    lines: Ints
    skipped: tuple[Skip, ...] = ()
    remarks: tuple[str, ...] = ()
    comma_is_delimiter: bool = False
    last_line_is_open: bool = False  # it has no line end, so it may be cut
    place: str = "line"  # what `lines` count

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> Column:
        """JSON may have a field only in other parts of the file."""
        return self.columns[name]() if name in self.columns else pa.nulls(len(self))

    def cell(self, name: str, row: int) -> str:
        return str(self[name][int(row)]).strip()[:40]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place} {self.lines[row]}: {problem}")

    def with_columns(self, **columns: Column) -> "Sheet":
        return replace(self, columns={**self.columns, **given(columns.items())})

    def without(self, is_out: Mask, why: str = "", *, is_loss: bool = False) -> "Sheet":
        """Only what is no row at all, such as a blank line, may go with no reason."""
        if not is_out.any():
            return self
        skip = Skip(why, int(is_out.sum()), int(self.lines[is_out.argmax()]), is_loss)
        kept = pa.array(~is_out)
        return replace(
            self,
            columns={name: cache(partial(_kept, get, kept)) for name, get in self.columns.items()},
            lines=self.lines[~is_out],
            skipped=(*self.skipped, skip) if why else self.skipped,
            last_line_is_open=self.last_line_is_open and not is_out[-1],
        )

    def without_last_line(self) -> "Sheet":
        return self.without(np.arange(len(self)) == len(self) - 1, CUT, is_loss=True)


def merged(skipped: Iterable[Skip]) -> list[Skip]:
    found: dict[str, Skip] = {}
    for one in skipped:
        known = found.get(one.why, one._replace(rows=0))
        found[one.why] = known._replace(rows=known.rows + one.rows)
    return list(found.values())


def losses(skipped: Iterable[Skip], place: str) -> list[str]:
    return [
        f"{place} {one.first_line} is cut off and was left out"
        if one.why == CUT
        else f"rows {one.why} were left out ({one.rows:,}, first on {place} {one.first_line})"
        for one in merged(skipped)
        if one.is_loss
    ]


def summary(path: Path, took: Iterable[str], rows: int, more: str, skipped: Iterable[Skip]) -> str:
    """The one line that says what a read took."""
    reasons = ", ".join(f"{one.rows:,} {one.why}" for one in merged(skipped))
    return (
        f"Read {path.name} as {'; '.join(took)}; {counted(rows, 'row')}{more}, "
        f"{sum(one.rows for one in skipped):,} skipped{reasons and f' ({reasons})'}."
    )


def whole_or_cut(sheet: Sheet, read: Callable[[Sheet], _T]) -> _T:
    """A last line with no end that cannot be read was still being written."""
    try:
        return read(sheet)
    except InputError as error:
        if not sheet.last_line_is_open or not len(sheet):
            raise
        if len(sheet) == 1 and sheet.lines[0] < _MAX_FIRST_LINE:
            raise
        try:
            return read(sheet.without_last_line())
        except InputError:
            raise error from None


def _kept(get: Callable[[], Column], is_kept: Column) -> Column:
    return get().filter(is_kept)


def given(columns: Iterable[tuple[str, Column]]) -> dict[str, Callable[[], Column]]:
    """Of two columns with one heading, the first counts."""
    found: dict[str, Callable[[], Column]] = {}
    for name, column in columns:
        found.setdefault(name, partial(_itself, column))
    return found


def _itself(column: Column) -> Column:
    return pa.array(column) if isinstance(column, np.ndarray) else column


@lru_cache(maxsize=4096)
def heading(text: str) -> str:
    """Turns " Latency (ms)" and "latencyMs" into "latency_ms", and "a.b" into "a_b"."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", text).lower()
    return re.sub(r"[\W_]+", "_", re.sub("[\u00b5\u03bc]", "u", text)).strip("_")


def find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of the wanted headings that is there, in whatever case and spacing."""
    spelled = {name.replace("_", ""): name for name in names} | {name: name for name in names}
    keys = (key for name in map(heading, wanted) for key in (name, name.replace("_", "")))
    return next((spelled[key] for key in keys if key in spelled), None)


def _marked(objects: Column) -> Column:
    """An object counts as a cell too, as `error` may be one."""
    is_full = reduce(pc.or_, (one.is_valid() for one in objects.flatten()), pa.scalar(False))
    return pc.if_else(pc.and_(objects.is_valid(), is_full), "a dict", None)


def of_arrow(path: Path, table: Any, lines: Ints, place: str = "line") -> Sheet:
    """A nested field is a column too."""
    columns = []
    while table.num_columns:
        nested = [at for at, one in enumerate(table.schema) if pa.types.is_struct(one.type)]
        for at, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            if pa.types.is_duration(column.type):
                name, column = f"{name}_{column.type.unit}", column.cast(pa.int64())
            elif pa.types.is_dictionary(column.type):
                column = column.cast(column.type.value_type)
            columns.append((heading(name), _marked(column) if at in nested else column))
        table = table.select(nested).flatten()
    return Sheet(path, given(columns), lines, place=place)


def joined(
    sheets: Iterable[Sheet],
    is_wanted: Callable[[str], bool] = bool,
    packed: Callable[[Column], Column] = _itself,
) -> Sheet:
    """As one, with only the wanted columns. There must be a sheet."""
    parts = [
        replace(one, columns=given((x, packed(one[x])) for x in one.columns if is_wanted(x)))
        for one in sheets
    ]
    if len(parts) == 1:
        return parts[0]
    every = dict.fromkeys(name for one in parts for name in one.columns)
    return replace(
        parts[-1],
        columns=given((name, _chained(parts, name)) for name in every),
        lines=np.concatenate([one.lines for one in parts]),
        skipped=tuple(skip for one in parts for skip in one.skipped),
    )


def _chained(parts: list[Sheet], name: str) -> Column:
    columns = [one[name] for one in parts]
    kinds = {one.type for one in columns} - {pa.null()} or {pa.string()}
    is_numeric = kinds == {pa.int64(), pa.float64()}
    kind = kinds.pop() if len(kinds) == 1 else pa.float64() if is_numeric else pa.string()
    chunks: list[Column] = []
    for one in columns:
        one = pa.nulls(len(one)) if pa.types.is_nested(one.type) and one.type != kind else one
        chunks += getattr(one := one.cast(kind, safe=False), "chunks", [one])
    found = pa.chunked_array(chunks, kind)
    return found.combine_chunks() if pa.types.is_primitive(kind) else found  # NumPy needs no copy


def check_chosen(
    path: Path, names: Collection[str], chosen: Mapping[str, str], among: Collection[str]
) -> None:
    for role, name in chosen.items():
        if role in among and name and not find(names, [name]):
            known = ", ".join(names)[:300]
            raise InputError(f"{path} has no column {name!r} for {role}; it has {known}.")
