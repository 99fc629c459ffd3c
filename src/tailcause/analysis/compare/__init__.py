"""One set of spans against another: what grew, and the evidence beside it. Rules see only this."""

from tailcause.analysis.compare.claims import Claim, Order, unknown
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.compare.losses import Losses
from tailcause.analysis.compare.samples import Focus, View
from tailcause.analysis.compare.usage import Usage

__all__ = ["Claim", "Contrast", "Focus", "Losses", "Order", "Usage", "View", "unknown"]
