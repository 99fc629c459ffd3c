"""A table as any reader gives it: Arrow columns, each row's line, and what was skipped."""

import re
from collections.abc import Callable, Iterable, Mapping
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
CUT, NO_TIME, OTHER_TEXT = (
    "a last line that is cut off",
    "rows with no time",
    "lines in another format",
)
_T = TypeVar("_T")


class Skip(NamedTuple):
    """Rows that were not read. They are a loss if they may have been spans."""

    what: str
    rows: int
    first_line: int
    is_loss: bool = False


@dataclass(frozen=True)
class Sheet:
    """Its headings are made plain by `heading`. A column may be a NumPy array, a function that
    builds it when it is first needed, or None if only its heading was kept."""

    path: Path
    columns: Mapping[str, Column]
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
        if (column := self.columns.get(name)) is None:
            return pa.nulls(len(self))
        if isinstance(column, np.ndarray):
            return pa.array(column)
        return column() if callable(column) else column

    def cell(self, name: str, row: int = 0) -> str:
        one = self[name][row : row + 1]
        return str((as_text(one) if pa.types.is_timestamp(one.type) else one)[0]).strip()[:40]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place} {self.lines[row]}: {problem}.")

    def refuse(self, is_wrong: Mask, name: str, problem: str) -> None:
        """If any row is wrong, quotes the first one's cell."""
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise self.error(row, f"{name} is {self.cell(name, row)!r}, {problem}")

    def require(self, chosen: Mapping[str, str]) -> None:
        """The columns that the user named must be there."""
        for role, name in chosen.items():
            if name and not find(self.columns, [name]):
                raise InputError(
                    f"{self.path} has no column {name!r} for {role}; in --column {role}=NAME, "
                    f"use one of {', '.join(self.columns)[:300]}."
                )

    def require_rows(self, title: str) -> "Sheet":
        if not len(self):
            raise InputError(
                f"{self.path} was read as {title}, but has no rows with times.{self._skips()} "
                "Check that the file is complete, and that the run got as far as logging any."
            )
        return self

    def with_columns(self, **columns: Column) -> "Sheet":
        return replace(self, columns={**self.columns, **columns})

    def with_remarks(self, *remarks: str) -> "Sheet":
        return replace(self, remarks=(*self.remarks, *remarks))

    def without(self, is_out: Mask, what: str = "", *, is_loss: bool = False) -> "Sheet":
        """Only what is no row at all, such as a blank line, may go unnamed."""
        if not is_out.any():
            return self
        skip = Skip(what, int(is_out.sum()), int(self.lines[is_out.argmax()]), is_loss)
        kept = pa.array(~is_out)
        filtered = cache(lambda name: self[name].filter(kept))
        return replace(
            self,
            columns={name: partial(filtered, name) for name in self.columns},
            lines=self.lines[~is_out],
            skipped=(*self.skipped, skip) if what else self.skipped,
            last_line_is_open=self.last_line_is_open and not is_out[-1],
        )

    def without_last_line(self) -> "Sheet":
        return self.without(np.arange(len(self)) == len(self) - 1, CUT, is_loss=True)

    def whole_or_cut(self, read: Callable[["Sheet"], _T]) -> _T:
        """A last line with no end that cannot be read was still being written."""
        try:
            return read(self)
        except InputError as error:
            if not self.last_line_is_open or len(self) < 2:
                raise
            try:
                return read(self.without_last_line())
            except InputError:
                raise error from None

    def summary(self, title: str, roles: Mapping[str, str], more: str = "") -> str:
        """What the read took. A role's column may be followed by its unit."""
        used = (x if x.split(" ")[0] == role else f"{role}={x}" for role, x in roles.items())
        return (
            f"Read {self.path.name} as {title}: {counted(len(self), 'row')}{more}. "
            f"Columns used: {', '.join(used)}.{self._skips()}"
        )

    def losses(self) -> list[str]:
        return [
            f"{self.place} {one.first_line} is cut off and was skipped"
            if one.what == CUT
            else f"{one.what} were skipped ({one.rows:,}, first on {self.place} {one.first_line})"
            for one in self._totals()
            if one.is_loss
        ]

    def _skips(self) -> str:
        found = ", ".join(f"{one.what} ({one.rows:,})" for one in self._totals())
        return found and f" Skipped: {found}."

    def _totals(self) -> Iterable[Skip]:
        found: dict[str, Skip] = {}
        for one in self.skipped:
            known = found.get(one.what, one._replace(rows=0))
            found[one.what] = known._replace(rows=known.rows + one.rows)
        return found.values()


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


def as_text(column: Column) -> Column:
    """Arrow's own cast of a date with a zone needs the system's table of zones."""
    if not (pa.types.is_timestamp(column.type) and column.type.tz):
        return column.cast(pa.string())
    return pc.binary_join_element_wise(
        as_text(column.cast(pa.timestamp(column.type.unit))), "Z", ""
    )


def of_arrow(path: Path, table: Any, lines: Ints, place: str = "line") -> Sheet:
    """A nested field is a column too. So is its object, as `error` may be one."""
    columns: dict[str, Column] = {}
    while table.num_columns:
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_duration(column.type):
                name, column = f"{name}_{column.type.unit}", column.cast(pa.int64())
            elif pa.types.is_struct(column.type):
                is_full = reduce(pc.or_, map(pc.is_valid, column.flatten()), pa.scalar(False))
                column = pc.if_else(pc.and_(column.is_valid(), is_full), "a dict", None)
            elif pa.types.is_dictionary(column.type):
                column = column.cast(column.type.value_type)
            columns.setdefault(heading(name), column)
        nested = [at for at, one in enumerate(table.schema) if pa.types.is_struct(one.type)]
        table = table.select(nested).flatten()
    return Sheet(path, columns, lines, place=place)


def joined(sheets: Iterable[Sheet]) -> Sheet:
    """There must be a sheet."""
    parts = list(sheets)
    every = dict.fromkeys(name for one in parts for name in one.columns)
    kept = {name for one in parts for name, column in one.columns.items() if column is not None}
    return replace(
        parts[-1],
        columns=every | {name: _chained([one[name] for one in parts]) for name in kept},
        lines=np.concatenate([one.lines for one in parts], dtype=np.int32),
        skipped=tuple(skip for one in parts for skip in one.skipped),
    )


def _chained(columns: list[Column]) -> Column:
    """Parts of different types become floats, or else text."""
    kinds = {one.type for one in columns} - {pa.null()} or {pa.string()}
    is_numeric = kinds == {pa.int64(), pa.float64()}
    kind = kinds.pop() if len(kinds) == 1 else pa.float64() if is_numeric else pa.string()
    chunks: list[Column] = []
    for one in columns:
        if one.type != kind and (pa.types.is_null(one.type) or pa.types.is_nested(one.type)):
            one = pa.nulls(len(one), kind)
        elif one.type != kind:
            one = one.cast(kind, safe=False) if is_numeric else as_text(one)
        chunks += getattr(one, "chunks", [one])
    found = pa.chunked_array(chunks, kind)
    return found.combine_chunks() if pa.types.is_primitive(kind) else found  # NumPy needs no copy
