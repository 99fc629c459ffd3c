"""A site in words, and the advice that speaks of it."""

from string import Formatter

from tailcause.model.causes import CAUSES
from tailcause.model.findings import Site
from tailcause.model.profiles import Share
from tailcause.model.sites import Place
from tailcause.model.verdicts import Part

_Templates = tuple[tuple[str | None, str], ...]
_WITH_PROBES = "record again with --all-detail, and fix anything listed as not observed"
_USUAL: dict[str, _Templates] = {
    "sleep": ((None, "shorten or remove the sleep in {frame}"),),
    "disk": (
        (None, "use {object} less often in {frame}, or in the background"),
        (None, "read or write less in {frame}, or in the background"),
    ),
    "network": (
        (None, "call {object} less often in {frame} (cache or batch it), or make it quicker"),
        (None, "make fewer calls in {frame} (cache or batch them), or make them quicker"),
    ),
}


def readable(frame: str) -> str:
    """A stripped library has no names for its functions."""
    return f"code in {frame[3:-1]}" if frame.startswith("? (") and frame.endswith(")") else frame


def public(place: Place | None) -> Site | None:
    if place is None or not place.is_public:
        return None
    site = Site(
        state=place.state,
        call=place.call,
        object=place.object,
        stack=place.frames or None,
        _frame=place.frame and readable(place.frame),
    )
    return None if site == Site() else site


def sentence(place: Place) -> str:
    """Empty if only the state is known."""
    what = " on ".join(filter(None, (place.call, place.object)))
    what += (
        f" (in the kernel's {place.function})" if place.function not in (None, place.call) else ""
    )
    frames = [*place.frames[:1], place.frame] if place.frame else []
    code = ", called from ".join(dict.fromkeys(map(readable, frames)))
    return ", in ".join(filter(None, (what.strip(), code)))


def advice(part: Part) -> str | None:
    """The first of the cause's templates that the site, or else the phase, can fill."""
    if part.cause == "unknown":
        return _WITH_PROBES if part.kind.has_probes else None
    phase = next((fact.values["phase"] for fact in part.facts if "phase" in fact.values), None)
    place, keys = part.place or Place(), {fact.key for fact in part.facts}
    if (text := _filled(CAUSES[part.cause].site_advice, place, phase)) is None:
        return None
    if "event_loop" in keys:
        return f"{text}, or move it off the event loop"
    if "other_route" in keys and part.cause == "peer" and place.frame:
        return f"move {readable(place.frame)} off the thread that serves other requests, and {text}"
    return text


def usual_advice(share: Share) -> str | None:
    """For a wait in every span, where no rule had anything better."""
    entry = next((entry for name, entry in CAUSES.items() if name == share.part), None)
    templates = _USUAL.get(share.part) or (entry.site_advice if entry else ())
    return _filled(templates, share.place or Place()) or (entry.advice if entry else None)


def _filled(templates: _Templates, place: Place, phase: str | None = None) -> str | None:
    frame = place.frame and readable(place.frame)
    known = {"call": place.call, "object": place.object, "frame": frame, "phase": phase}
    for state, template in templates:
        fields = (field for _, field, _, _ in Formatter().parse(template) if field)
        # Which line waits for the GPU says nothing of why that was slow.
        is_for_it = state == place.state or (state is None and place.state != "gpu")
        if is_for_it and all(known[field] for field in fields):
            return template.format(**known)
    return None
