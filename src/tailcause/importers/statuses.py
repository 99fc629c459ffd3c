"""Which statuses are failures, in a log that does not say whose codes they are."""

import re
import unicodedata
from http import HTTPStatus

from tailcause.importers import cells
from tailcause.importers.layout import HTTP_FAILURE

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
_MAX_SHOWN, _MAX_CHARS = 4, 24


class Statuses:
    """Of one file. What a number means depends on the others in its column."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._unknown: dict[str, None] = {}

    def are_failures(self, texts: list[str]) -> list[bool]:
        self._numbers |= {int(found[1]) for found in map(_NUMBER.match, texts) if found}
        is_http = not _HTTP.isdisjoint(self._numbers)
        return [self._is_failure(text, is_http) for text in texts]

    def _is_failure(self, text: str, is_http: bool) -> bool:
        if found := _NUMBER.match(text):
            number = int(found[1])
            if re.match(HTTP_FAILURE, found[1]):
                return True
            if is_http:
                return not HTTPStatus.CONTINUE <= number < HTTPStatus.INTERNAL_SERVER_ERROR
            return number != 0 and self._numbers != {1}  # an exit code, or gRPC's
        text = unicodedata.normalize("NFKC", text)
        word = _PREFIX.sub("", re.sub(r"[\W_]", "", text.lower().partition(":")[0]))
        if _FAILURE.match(word):
            return True
        is_known = text.lower() in cells.MISSING or _SUCCESS.match(word)
        if not is_known and len(self._unknown) < _MAX_SHOWN:
            self._unknown[text[:_MAX_CHARS]] = None
        return False

    def doubt(self) -> str:
        """What was taken for a success, and may be none."""
        lone = [str(x) for x in self._numbers] if self._numbers in ({0}, {1}) else []
        if not (texts := [*self._unknown, *lone]):
            return ""
        return (
            f"statuses of unknown meaning, such as {', '.join(texts)}, were taken as "
            "successes; if any is a failure, add a `success` column of true and false."
        )
