"""Turns a path that a client sent into a route. Only what reads as a name is kept."""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import unquote

ID = "{id}"
CHECKS = "(health checks)"  # and scrapes, in the name of a port's
RARE = "other requests"  # of all the routes that have too few for a baseline
MIN_REQUESTS = 8  # fewer have no baseline of their own
MAX_CHARS = 120
# A pattern and its replacement, in order. Arrow can run them too, on a whole log at once.
FIRST_STEPS = (
    (r"(?s)[?#].*| HTTP/[\d.]+$", ""),
    (r"\w+://([^/]*@)?|;[^/]*", ""),
    *[(r"/([0-9]+|[0-9a-fA-F-]{16,})(/|$)", rf"/{ID}\2")] * 2,  # two in a row share a slash
    (r"([-_.])[0-9]{6,}($|[-_./])", rf"\1{ID}\2"),
)
_CHECK = re.compile(
    r"((GET|HEAD) )?(/(api|v\d|-|_\w*|internal|actuator|q))*/_*"
    r"(health\w*|(ready|live|status|startup)z|ready|live|readiness|liveness|ping|metrics)"
    r"(/(live|ready|liveness|readiness|startup|\{path\}))?/?( \(.*\))?$"
)
_HAS_URL = re.compile(r"(^| )/|://|\?[^ =]+=")
_PLACEHOLDER = re.compile(r"\$?\{[\w:*.]*\}|<[\w:]+>|\[[\w.]+\]|\*")
_BETWEEN_WORDS = re.compile(r"[-_.:() ]+")
_RUN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_HEX = re.compile(r"(?=.*\d)([0-9a-f]{6,}|[0-9A-F]{6,})|[a-f]{8,}")
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{6}|q[^ulw]|[jv][^aeiouy]|z[^aeiouyz]|x[^aeiouycpt]")
# Lengths of a word: any may be so short, one among others so short, and from here it may be a key.
_TINY_CHARS, _SHORT_CHARS, _KEY_CHARS, _MAX_WORD_CHARS = 5, 8, 16, 48
_LEAST_RUN_CHARS, _MAX_RUN_CHARS, _MAX_CAPITALS, _MAX_DIGITS = 2.6, 24, 8, 5


def of_path(path: str) -> str:
    """It may be a whole URL, and follow a method."""
    for pattern, replacement in FIRST_STEPS:
        path = re.sub(pattern, replacement, path[: 20 * MAX_CHARS])
    return with_only_names(path)


def with_only_names(path: str) -> str:
    """What follows FIRST_STEPS."""
    start, *levels = path.split("/")
    return "/".join([start, *(x if _is_name(x) else ID for x in levels)])[:MAX_CHARS]


def is_check(name: str) -> bool:
    """Whether spans of this name are a prober's or a scraper's, and no user's."""
    return CHECKS in name or bool(_CHECK.match(name))


def of_name(name: str) -> str:
    """Load tests and tracers name a request by its URL, unless they are told otherwise."""
    return of_path(name) if _HAS_URL.search(name) else name


def without_numbers(route: str) -> str:
    """What `/orders/A-1041` and `/orders/A-1042` share. So do a few models, but not many."""
    return re.sub(r"/[^/]*\d{3}[^/]*", f"/{ID}", route)


@lru_cache(maxsize=4096)
def _is_name(level: str) -> bool:
    words = [x for x in _BETWEEN_WORDS.split(_PLACEHOLDER.sub(" ", unquote(level))) if x]
    if not words:
        return True
    is_code = len(words) > 2 and len(set(map(len, words))) == 1 and not level.islower()
    if is_code or all(map(str.isdigit, words)):
        return False
    return all(_is_word(word, _SHORT_CHARS if words[1:] else _TINY_CHARS) for word in words)


def _is_word(word: str, free_chars: int) -> bool:
    """Whether a person made it up, as resnet50 or getUserById, and no random generator."""
    if not word.isascii():
        return word.isalpha()
    if not word.isalnum() or len(word) > _MAX_WORD_CHARS or _HEX.fullmatch(word):
        return False
    if len(word) <= (free_chars if word.islower() or word.isupper() else _TINY_CHARS):
        return True
    runs = _RUN.findall(word)
    numbers = [run for run in runs if run.isdigit()]
    letters = [run for run in runs if not run.isdigit()]
    acronyms = [run for run in letters if run[1:].isupper()]
    if len(numbers) > 2 or len("".join(numbers)) > _MAX_DIGITS:
        return False
    if len(acronyms) > 1 or len("".join(acronyms)) > _MAX_CAPITALS:
        return False
    if len("".join(letters)) < _LEAST_RUN_CHARS * len(letters):
        return False
    if len(word) < _KEY_CHARS and word.islower():
        return True
    words = [run.lower() for run in letters if run not in acronyms]
    if words[1:] and len(words[0]) <= _TINY_CHARS and word.startswith(words[0]) and not numbers:
        del words[0]  # as in httpHeaders
    return all(map(_is_readable, words))


def _is_readable(run: str) -> bool:
    vowels = sum(map(run.count, "aeiouy"))
    if len(run) > _MAX_RUN_CHARS or (len(run) > 1 and 6 * vowels < len(run)):
        return False
    return not _UNPRONOUNCEABLE.search(run)
