"""What a layout declares, and so which of a sheet's columns has which role."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tailcause.importers import cells
from tailcause.importers.json_text import Expand
from tailcause.importers.roles import ROLES, TIMES, split_unit
from tailcause.importers.sheet import Sheet, find
from tailcause.importers.values import Hints

_OFFSETS = ("offset", "start_offset", "sent", "t")  # with a unit, and from the run's start
NEVER = "(?!)"
HTTP_FAILURE = r"(5\d\d|408|429|499|000)\b"


@dataclass(frozen=True, eq=False)
class Layout:
    """One tool's way to log spans.

    A table is known by its `marks`: each is a heading that it must have, or several with `|`
    between. Text is known by the first of its `lines`, whose groups are its columns.

    `columns` has the headings for each role, best first. Beside ROLES, a `method` and a `path`
    make a name, and `gaps` lists the times between tokens.

    `skips` names the rows that are no spans. Those are the ones in which all the given columns
    begin with their patterns.
    """

    title: str
    columns: Mapping[str, str]
    marks: str = ""
    lines: tuple[str, ...] = ()
    unit: str | None = None  # of the durations whose heading has none
    other_times: str = ""  # more headings with that unit, which a user may choose
    failure: str = HTTP_FAILURE  # how the `status` of one begins
    cut_short: str = NEVER  # and that of one which the tool itself ended
    name: str | None = "request"  # where no column gives one. None is the file's
    has_own_clock: bool = False  # its times may count from any origin
    cuts_seconds: bool = False  # its dates may be cut to whole seconds
    rows: Expand | None = None  # of a JSON object that holds many
    inside: str = ""  # some text that such a file has, where its `marks` are common words
    skips: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    prepare: Callable[[Sheet], Sheet] = lambda sheet: sheet  # all the file's rows, if it has any
    needs: str = ""  # the headings that `prepare` reads
    has_other_text: bool = False  # so a line that is no row is no loss
    has_steps: bool = False  # its rows count steps, and `steps` reads them
    is_sampled: bool = False  # a row's time is one step's, and no mean since the row before

    def fits(self, names: Collection[str]) -> bool:
        return bool(self.marks) and all(find(names, x.split("|")) for x in self.marks.split())

    def assign(self, names: Collection[str], chosen: Mapping[str, str]) -> dict[str, str]:
        """What the user chose comes first. An empty choice leaves its role with no column."""
        named = {role: find(names, [x]) for role, x in chosen.items() if role in ROLES and x}
        roles = {role: name for role, name in named.items() if name}
        free = [name for name in names if name not in roles.values()]
        taken = {*chosen, *(("method", "path") if "name" in chosen else ())}
        for role, headings in self.columns.items():
            has_unit = self is HOME_MADE and role in (*TIMES, "queue", "first_token")
            stems = {split_unit(x)[0] if has_unit else x: x for x in reversed(free)}
            if role not in taken and (found := find(stems, headings.split())):
                roles[role] = stems[found]
        offsets = [x for x in free if split_unit(x)[0] in _OFFSETS and split_unit(x)[1]]
        if self is HOME_MADE and offsets and not {"start", "end"} & {*roles, *chosen}:
            roles["start"] = offsets[0]
        return roles

    def unit_of(self, name: str, hints: Hints) -> str | None:
        is_own = find([name], " ".join([*self.columns.values(), self.other_times]).split())
        return split_unit(name)[1] or (self.unit if is_own else None) or hints.unit

    def without_skips(self, sheet: Sheet) -> Sheet:
        for what, patterns in self.skips.items():
            found = {find(sheet.columns, x.split()) or "": patterns[x] for x in patterns}
            if "" not in found:
                are_alike = [cells.matches(sheet[name], found[name]) for name in found]
                sheet = sheet.without(np.logical_and.reduce(are_alike), what)
        return sheet


class Opened(NamedTuple):
    layout: Layout
    sheets: Iterator[Sheet]


HOME_MADE = Layout("a table", ROLES, name=None)
