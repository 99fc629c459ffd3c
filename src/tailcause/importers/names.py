"""Names a log's rows: by a column, or by the method and route of each request."""

import unicodedata
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells, text_rows
from tailcause.importers.sheet import Column, Sheet
from tailcause.model import routes
from tailcause.model.columns import constant
from tailcause.model.tables import Table

_MAX_NUMBERED = 16  # routes that differ only in a number, such as models; more are ids
_MAX_SPELLINGS = 10_000


def routes_of(sheet: Sheet, roles: dict[str, str]) -> Column:
    """Methods and paths, less what Arrow can take out. That leaves far fewer for Python."""
    parts = (cells.text(sheet[roles.get(role, "")]) for role in ("method", "path"))
    texts, places = cells.distinct(pc.binary_join_element_wise(*parts, " "))
    texts = pc.replace_substring_regex(texts, r"^[A-Z]+ ([A-Z]+ )", r"\1")  # the path had it too
    for pattern, replacement in routes.FIRST_STEPS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts.take(places)


def read(sheet: Sheet, roles: dict[str, str], default: str) -> tuple[list[str], Table]:
    """The names, and each row's. A rare spelling joins the usual one, and rare routes join."""
    if not (column := roles.get("name") or roles.get("path")):
        return [default], constant(0, len(sheet), np.uint32)
    texts, places = cells.distinct(sheet[column])
    are_routes = "name" not in roles
    plain = routes.with_only_names if are_routes else routes.of_name
    names, places = _merged([plain(text) or default for text in texts.to_pylist()], places)
    if are_routes:
        alike = Counter(shapes := list(map(routes.without_numbers, names)))
        pairs = zip(names, shapes, strict=True)
        names, places = _merged(
            [x if alike[x] > _MAX_NUMBERED else own for own, x in pairs], places
        )
    is_rare = np.bincount(places) < routes.MIN_REQUESTS
    usual = {_folded(name): name for name, rare in zip(names, is_rare, strict=True) if not rare}
    for at in np.flatnonzero(is_rare) if is_rare.sum() < _MAX_SPELLINGS else ():
        if same := usual.get(_folded(names[at])):
            names[at], is_rare[at] = same, False
    if are_routes and is_rare.sum() > 1:
        other = "request" if is_rare.all() else routes.RARE
        names = [other if rare else name for name, rare in zip(names, is_rare, strict=True)]
    return _merged(names, places)


def _merged(names: list[str], places: Table) -> tuple[list[str], Table]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return list(numbers), np.array([numbers[name] for name in names], np.uint32)[places]


def _folded(name: str) -> str:
    name = unicodedata.normalize("NFKC", text_rows.plain(name))
    return name.casefold().replace(". ", " ").rstrip(".")
