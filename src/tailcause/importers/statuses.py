"""Which rows failed, by their status, their error or their word for success."""

import re
import unicodedata
from http import HTTPStatus

import numpy as np

from tailcause.importers import cells
from tailcause.importers.layout import HOME_MADE, HTTP_FAILURE, Layout
from tailcause.importers.sheet import Sheet
from tailcause.model.tables import Mask, Outcome, Table
from tailcause.model.units import some

ROLES = ("status", "success", "error")
_FALSE = r"(false|f|no|n|0(\.0*)?|falsch|faux|falso|fail.*|error)$"
# A fraction under the heading `error` is a measurement.
_NO_ERROR = rf"{cells.MISSING}|(false|no|ok|success|nil|<nil>|\[\]|0|-?\d*[.,]\d+(e.*)?)$"
_NUMBER = re.compile(r"(?:http[ _]?)?(-?\d{1,9})\b", re.IGNORECASE)
_HTTP = {code.value for code in HTTPStatus if code >= HTTPStatus.OK} | {499}
_PREFIX = re.compile(r"^(grpc)?(statuscode|status|codes?)?")
# Among them are all of gRPC's.
_FAILURE = re.compile(
    r"err|fail|timeout|timedout|cancel|unknown$|invalid|deadline|notfound|alreadyexists|abort"
    r"|permissiondenied|resourceexhausted|outofrange|unimplemented|internal|dataloss|unauth"
    r"|crash|kill|oom|reject|drop|disconnect|expired|fatal|throttled|overloaded|ko$|false$"
    r"|badgateway|toomanyrequests"
    r"|(?!no|without).*(errors?|exception|timeout|failed|failure|refused|reset|unavailable)$"
)
_SUCCESS = re.compile(r"ok|succe|done|complete|finished|pass|true$|unset$|good$|noerror$")


def outcomes(sheet: Sheet, layout: Layout, roles: dict[str, str]) -> tuple[Table, list[str]]:
    """Each row's Outcome, and any doubt. Where a row says whether it succeeded, that decides."""
    found, doubts = np.zeros(len(sheet), np.uint8), list[str]()
    if name := roles.get("error"):
        found[~cells.matches(sheet[name], _NO_ERROR)] = Outcome.FAILED
    if (name := roles.get("status")) and layout is HOME_MADE:
        has_failed, doubts = _guessed(sheet, name)
        found[has_failed] = Outcome.FAILED
    elif name:
        found[cells.matches(sheet[name], layout.failure)] = Outcome.FAILED
        found[cells.matches(sheet[name], layout.cut_short)] = Outcome.CUT_SHORT
    if name := roles.get("success"):
        found[~cells.matches(sheet[name], cells.MISSING)] = 0
        found[cells.matches(sheet[name], _FALSE)] = Outcome.FAILED
    return found, [] if name else doubts


def _guessed(sheet: Sheet, name: str) -> tuple[Mask, list[str]]:
    """For a log that does not say whose codes they are."""
    column, places = cells.distinct(sheet[name])
    texts = column.to_pylist()
    numbers = {int(found[1]) for found in map(_NUMBER.match, texts) if found}
    verdicts = [_is_failure(text, numbers) for text in texts]
    unknown = [text[:24] for text, x in zip(texts, verdicts, strict=True) if x is None]
    doubt = (
        f"In {sheet.path}, rows whose {name} is {some(unknown, 4)} were counted as successes; if "
        "any of those means failure, add a column named success with true or false."
    )
    return np.array(verdicts, bool)[places], [doubt] if unknown else []


def _is_failure(text: str, numbers: set[int]) -> bool | None:
    """None if that is not known. What a number means depends on the others in its column."""
    if found := _NUMBER.match(text):
        if re.match(HTTP_FAILURE, found[1]):
            return True
        if not _HTTP.isdisjoint(numbers):
            return not HTTPStatus.CONTINUE <= int(found[1]) < HTTPStatus.INTERNAL_SERVER_ERROR
        return None if numbers in ({0}, {1}) else int(found[1]) != 0  # an exit code, or gRPC's
    text = unicodedata.normalize("NFKC", text).lower()
    if _FAILURE.match(word := _PREFIX.sub("", re.sub(r"[\W_]", "", text.partition(":")[0]))):
        return True
    return False if re.match(cells.MISSING, text) or _SUCCESS.match(word) else None
