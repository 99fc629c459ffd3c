"""A Python frame as text, in the job and in the recorder alike. Standard library only."""

from __future__ import annotations

from os.path import basename

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_FRAME_CHARS, MAX_FRAMES = 120, 32
_OURS = "/tailcause/instrument/"
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>")  # which take their function's name
_INSTALLED = ("/site-packages/", "/dist-packages/")


def ownership(file: str) -> int:
    """2 for the user's code, 1 for an installed package, 0 for Python's own, and -1 for ours."""
    if _OURS in file:
        return -1
    if any(part in file for part in _INSTALLED) or (file[:1] == "<" and " generated " in file):
        return 1
    if file.startswith("<eval_with_key>") or "/torchinductor_" in file:  # torch.compile wrote it
        return 1
    return 0 if "/lib/python3" in file or "/lib64/python3" in file or file[:2] == "<f" else 2


def frame_text(function: str, file: str, line: int) -> str:
    text = f"{function[:MAX_FRAME_CHARS]} ({basename(file)[:MAX_FRAME_CHARS]}:{line})"
    return text.replace(" < ", "<")


def describe(
    frames: Sequence[tuple[str, str, int]], thread: str, *, is_spinning: bool = False
) -> tuple[str, str]:
    """A label's text and detail, from each frame's function, file and line, innermost first."""
    frames = [frame for frame in frames if ownership(frame[1]) >= 0]
    if not frames:
        return "", ""
    for at in range(len(frames) - 2, -1, -1):
        if frames[at][0] in _INLINE and frames[at][1] == frames[at + 1][1]:
            frames[at] = (frames[at + 1][0], *frames[at][1:])
    own = max(range(len(frames)), key=lambda at: (ownership(frames[at][1]), -at))
    # The innermost are kept, and the user's own however far out they begin.
    inner = min(own, MAX_FRAMES // 2)
    kept = [*range(inner), *range(own, len(frames))][:MAX_FRAMES]
    texts, last = [], -1
    for at in kept:
        if at > last + 1:
            texts.append(f"({at - last - 1} more)")
        texts.append(frame_text(*frames[at]))
        last = at
    if last + 1 < len(frames):
        texts.append(f"({len(frames) - last - 1} more)")
    detail = f"{inner + (own > inner)} {int(is_spinning)} {thread[:MAX_FRAME_CHARS]}"
    return " < ".join(texts), detail
