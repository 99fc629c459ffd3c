"""Python stacks as text: names, files and lines, and never a value."""

import os
from collections.abc import Sequence

MAX_FRAMES, MAX_FRAME_CHARS = 32, 120
_OURS = "/tailcause/instrument/"
_INSTALLED = ("/site-packages/", "/dist-packages/")

Place = tuple[str, str, int]  # function, file and line


def _ownership(file: str) -> int:
    """2 for the user's code, 1 for an installed package, and 0 for Python's own."""
    if any(part in file for part in _INSTALLED):
        return 1
    return 0 if "/lib/python3" in file or "/lib64/python3" in file or file[:2] == "<f" else 2


def describe(frames: Sequence[Place], thread: str, *, is_spinning: bool = False) -> tuple[str, str]:
    """A label's text and detail, from each frame's function, file and line, innermost first."""
    frames = [frame for frame in frames if _OURS not in frame[1]]
    if not frames:
        return "", ""
    own = max(range(len(frames)), key=lambda at: (_ownership(frames[at][1]), -at))
    # The innermost are kept, and the user's own however far out they begin.
    inner = min(own, MAX_FRAMES // 2)
    kept = [*range(inner), *range(own, len(frames))][:MAX_FRAMES]
    texts, last = [], -1
    for at in kept:
        if at > last + 1:
            texts.append(f"({at - last - 1} more)")
        name, file, line = frames[last := at]
        text = f"{name[:MAX_FRAME_CHARS]} ({os.path.basename(file)[:MAX_FRAME_CHARS]}:{line})"
        texts.append(text.replace(" < ", "<"))
    if last + 1 < len(frames):
        texts.append(f"({len(frames) - last - 1} more)")
    detail = f"{inner + (own > inner)} {int(is_spinning)} {thread[:MAX_FRAME_CHARS]}"
    return " < ".join(texts), detail
