"""What other loader settings would save: the batches are replayed through the workers' queues."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tailcause.analysis.queries.budget.steps import StepBlock
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.budgets import Item
from tailcause.model.rows import lengths_ns
from tailcause.model.states import State
from tailcause.model.tables import MS, Fetched, Floats, Mask, Table
from tailcause.model.verdicts import Fact

_PREFETCHED = 2  # batches for each worker, by default


class Batches:
    """A block's, each with the wait for it and the steps' time up to the next."""

    def __init__(self, block: StepBlock, loading: Table) -> None:
        window = block.contrast.slow.window
        is_during = (loading["end_ns"] > window.start_ns) & (loading["start_ns"] < window.end_ns)
        rows = loading.compress(is_during)
        is_batch, is_turn = rows["value"] >= Fetched.BATCH, rows["value"] == Fetched.NO_BATCH
        self.is_first: Mask = np.diff(np.cumsum(is_turn)[is_batch], prepend=0) > 0
        self.turning_ns = float(lengths_ns(rows)[is_turn].sum())
        own, waits = rows.compress(is_batch), Window.of(rows) if len(rows) else window
        so_far_ns = np.cumsum(lengths_ns(rows) * ~is_turn)
        self.wait_ns = np.diff(so_far_ns[is_batch], prepend=0).astype(float)
        working = window.without(waits) or window
        self.work_ns = working.overlap_ns(own["end_ns"], np.r_[own["end_ns"], window.end_ns][1:])
        self.ns = float(self.wait_ns.sum() + self.work_ns.sum())

    def replayed_ns(self, load_ns: Floats, workers: int) -> float:
        """The workers take turns, and none runs ahead into the next pass."""
        now_ns, taken_ns, free_ns = 0.0, list[float](), [0.0] * workers
        for load, work, is_first in zip(load_ns, self.work_ns, self.is_first, strict=True):
            if is_first:
                taken_ns, free_ns = [], [now_ns] * workers
            turn, ahead = len(taken_ns) % workers, _PREFETCHED * workers
            asked_ns = taken_ns[-ahead] if len(taken_ns) >= ahead else 0
            free_ns[turn] = max(free_ns[turn], asked_ns) + load
            taken_ns.append(max(now_ns, free_ns[turn]))
            now_ns = taken_ns[-1] + work
        return now_ns


def advised(
    item: Item,
    block: StepBlock,
    loading: Table,
    loader: Mapping[str, str],
    cpus: float,
    handed_times: float,
) -> Item:
    """`cpus` are this rank's share of those that it is allowed. Workers would give `handed_times`
    as many batches as the steps take."""
    frame, batches = item.place and item.place.frame, Batches(block, loading)
    if not loader.get("num_workers", "").isdecimal() or len(batches.wait_ns) < T.MIN_SPANS:
        return replace(item, advice=Fact("load_less", frame=frame))
    workers, waited_ns = int(loader["num_workers"]), batches.wait_ns.sum() + batches.turning_ns
    is_lasting, firsts = loader.get("persistent_workers") == "True", batches.is_first
    # Workers that keep up take no longer for a batch than the steps do for one of each.
    load_ns = workers * np.mean((batches.wait_ns + batches.work_ns)[~firsts | firsts.all()])
    starting_ns = batches.turning_ns + (batches.wait_ns[firsts] - load_ns).clip(0).sum()
    if workers and not is_lasting and starting_ns > T.LEADER_SHARE * waited_ns:
        most_ns = batches.turning_ns + batches.wait_ns[firsts].sum()
        shares = starting_ns / waited_ns, most_ns / waited_ns
        return _with_saving(item, Fact("lasting_workers", workers=workers), *shares)
    loads_ns = np.full(len(firsts), load_ns) if workers else batches.wait_ns
    least_ns = _cpu_ns(block) * batches.ns / block.contrast.slow.sum_ns / cpus

    def took_ns(count: int, slower: float = 1) -> float:
        return max(batches.replayed_ns(loads_ns * slower, count), least_ns * slower)

    # Beside the steps, loading is a little slower than alone.
    slower = 1 + T.CLOSE_SHARE
    times_ns = {n: took_ns(n, slower) for n in range(workers + 1, workers + 2 * T.MIN_SPANS + 1)}
    enough_ns = (1 + T.NOISE_SHARE) * min(times_ns.values())
    count = min(n for n, ns in times_ns.items() if ns <= enough_ns)
    as_is_ns = took_ns(workers) if workers else batches.ns
    # Taking a batch over from another process costs the loop one or two milliseconds.
    handing_ns = 0 if workers else MS * len(firsts) * handed_times
    most_ns = as_is_ns - took_ns(count) - handing_ns
    fewest_ns = as_is_ns - times_ns[count] - 2 * handing_ns
    is_crowded = block.by_part_ns.get("cpu_contention", 0) > T.MINOR_SHARE * block.ns
    if is_crowded and not workers:  # so not by its loader
        return replace(item, advice=Fact("load_less", frame=frame))
    if fewest_ns < T.MINOR_SHARE * waited_ns or is_crowded:
        is_full = is_crowded or least_ns * slower >= times_ns[count]
        tip = Fact("load_less", frame=frame, workers=workers, cpus=cpus if is_full else None)
        return replace(item, advice=tip)
    tip = Fact(
        "more_loader_workers",
        count=count,
        workers=workers,
        needs_lasting=not is_lasting and bool(firsts[1:].any()),
        is_iterable=loader.get("is_iterable") == "True",
        exceeds_cpus=count > 2 * max(cpus, 1),
    )
    is_faithful = abs(as_is_ns - batches.ns) < T.CLOSE_SHARE * batches.ns
    if not (is_faithful and least_ns) or block.steps.job.id.rank is not None:
        return replace(item, advice=tip)
    # On a GPU, only the waits that left it idle can be gained.
    exposed_ns = block.by_part_ns["input_pipeline"] * batches.ns / block.ns
    return _with_saving(item, tip, fewest_ns / exposed_ns, most_ns / exposed_ns)


def _with_saving(item: Item, advice: Fact, least_share: float, most_share: float) -> Item:
    saving_ns = item.ns * min(least_share, 1), item.ns * min(most_share, 1)
    return replace(item, advice=advice, saving_ns=saving_ns)


def _cpu_ns(block: StepBlock) -> float:
    """Of all the job's threads, during the steps."""
    side = block.contrast.slow
    running = side.scope.time_in(State.RUNNING, side.scope.threads(side.scope.own_pids))
    seen = block.steps.job.with_waits(side.window)
    return seen.total(running, "dur_ns") * side.sum_ns / seen.length_ns if seen else 0
