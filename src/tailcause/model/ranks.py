"""What is compared across the ranks of one job."""

from dataclasses import dataclass

from tailcause.model.tables import Floats, Ints


@dataclass(frozen=True)
class RankGrid:
    """How much later than its group each rank (a row) was in each step, or NaN if not seen."""

    ranks: Ints
    steps: Ints
    late_ms: Floats
