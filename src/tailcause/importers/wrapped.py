"""A log whose lines Docker, Kubernetes or a log shipper has put inside its own."""

import json
import re

# The program's line as a field of a JSON object, or its JSON after a prefix.
_FIELD = re.compile(r'"(?:log|message|textPayload)": ?(?=")')
_PREFIXED = re.compile(r'[^{"]{1,300}(?=\{")')


def unwrapped(text: str) -> str:
    return "\n".join(map(_inner, text.split("\n")))


def is_wrapped(head: str) -> bool:
    lines = head.split("\n")[:-1]
    return 2 * sum(_inner(line) != line for line in lines) > len(lines)


def _inner(line: str) -> str:
    if not line.startswith("{"):
        prefix = _PREFIXED.match(line)
        return line[prefix.end() :] if prefix and line.endswith("}") else line
    if not (field := _FIELD.search(line)):
        return line
    try:
        text: str = json.JSONDecoder(strict=False).raw_decode(line, field.end())[0]
    except ValueError:
        return line
    return text.encode(errors="replace").decode().strip("\r\n").replace("\n", " ")
