"""What to change about a line of the budget, in this job's own settings."""

from dataclasses import replace
from math import ceil

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.compare import Focus, View
from tailcause.analysis.queries.budget import intervals, loader, plans
from tailcause.analysis.queries.budget.steps import StepBlock
from tailcause.model import thresholds as T
from tailcause.model.budgets import Item
from tailcause.model.notes import Rank, Settings
from tailcause.model.signals import Signal
from tailcause.model.sites import Place, Stack
from tailcause.model.states import State
from tailcause.model.tables import Activity, Fetched, Phase, Table
from tailcause.model.verdicts import Fact, Part, Slowdown

_FOR_CPUS = ("cpu_contention", "cpu_throttling")


class Adviser:
    def __init__(self, steps: Series, loading: Table, aside_batches: int = 0) -> None:
        self._aside_batches = aside_batches
        self._seen, self._loading = steps.job.outline, loading
        self._is_training = steps.name == plans.TRAIN_STEP
        pid = int(steps.spans["pid"][-1])
        own = [one for one in self._seen.all(Settings) if one.pid in (pid, 0)]
        self._settings = {one.of: one.values for one in own}
        self._guards = [one for one in own if one.of == "recompiled"]
        self._ranks = len({one.rank for one in self._seen.all(Rank) if one.size > 1}) or 1
        self._allowed = self._settings.get("cpus", {}).get("allowed", "").split()

    def less_often(self, item: Item, every: int, steps_ns: float) -> Item:
        """So that it takes about a tenth of what the steps do, and still comes twice."""
        if (count := item.count or 0) < 2 * 2 or not every:
            return item
        times = min(max(ceil(item.ns / steps_ns / T.CLOSE_SHARE), 2), count // 2)
        times, changes = intervals.longer(self._settings.get("trainer", {}), item.part, times)
        frame = item.place and item.place.frame
        advice = Fact(
            "less_often", part=item.part, every=every, times=times, frame=frame, changes=changes
        )
        # The last may come with the end of the run, whatever the setting.
        left, each_ns = count // times, item.ns / count
        saving_ns = each_ns * (count - left - (count % times > 0)), each_ns * (count - left)
        return replace(item, advice=advice, saving_ns=saving_ns)

    def in_steps(self, item: Item, block: StepBlock) -> Item:
        frame = item.place and item.place.frame
        if item.part == "input_pipeline":
            settings = self._settings.get("loader", {})
            # Trainer gives its evaluations as many workers.
            is_shared = self._settings.get("trainer", {}).get("name") == "Trainer"
            batches = int((self._loading["value"] >= Fetched.BATCH).sum()) or 1
            times = 1 + is_shared * self._aside_batches / batches
            return loader.advised(item, block, self._loading, settings, self._cpus(block), times)
        if item.part == "cold_start" and self._guards:
            advice = Fact("steady_guard", guard=self._guards[-1].values.get("guard", ""))
            return replace(item, advice=advice, saving_ns=(item.ns, item.ns))
        if item.part in _FOR_CPUS and (tip := self._fewer_threads(block)):
            return replace(item, advice=tip)
        if item.part == "cpu" and block.contrast.slow.is_gpu_timed:
            return self._feeding_gpu(item, block)
        if item.part == "sleep" and frame:
            is_alone = block.steps.job.id.rank is None
            saving_ns = (item.ns, item.ns) if is_alone else None
            return replace(item, advice=Fact("no_sleep", frame=frame), saving_ns=saving_ns)
        found, ranked = block.verdicts.get(item.part), {x.pid for x in self._seen.all(Rank)}
        if found and found.culprit and (found.culprit.is_target or found.culprit.pid in ranked):
            return item
        return replace(item, verdict=found)

    def for_training(self, found: Slowdown) -> Slowdown:
        """Says why `torch.compile` compiled again, and that a start-up is no trouble."""
        guards = [x.values.get("guard", "") for x in self._guards if x.t_ns <= found.end_ns]

        def told(part: Part) -> Part:
            if self._is_training and any(fact.key == "first_call" for fact in part.facts):
                return replace(part, advice=Fact("starts_once"))
            if not guards or all(fact.key != "compiling_again" for fact in part.facts):
                return part
            facts = (*part.facts, Fact("guard_failed", guard=guards[-1]))
            return replace(part, facts=facts, advice=Fact("steady_guard", guard=guards[-1]))

        return replace(found, parts=tuple(map(told, found.parts)))

    def _quota(self, block: StepBlock) -> float:
        side = block.contrast.slow
        quotas = (rows["value"][-1] for rows in side.scope.series(Signal.CPU_QUOTA).values())
        return float(min((cores for cores in quotas if cores > 0), default=np.inf))

    def _cpus(self, block: StepBlock) -> float:
        """Ranks that are allowed the same CPUs share them."""
        allowed = len(self._allowed) or self._seen.origin.cpus
        mine = self._settings.get("cpus")
        alike = sum(x.of == "cpus" and x.values == mine for x in self._seen.all(Settings))
        return min(allowed / min(max(alike, 1), self._ranks), self._quota(block) / self._ranks)

    def _fewer_threads(self, block: StepBlock) -> Fact | None:
        threads, cpus = self._settings.get("threads", {}), self._cpus(block)
        count = int(text) if (text := threads.get("count", "")).isdecimal() else 0
        if count <= max(cpus, 1):
            return None
        return Fact(
            "fewer_threads",
            count=count,
            cpus=cpus,
            ranks=self._ranks,
            is_quota=cpus == self._quota(block) / self._ranks,
            is_by_variable=threads.get("OMP_NUM_THREADS", "") in ("", text),
        )

    def _feeding_gpu(self, item: Item, block: StepBlock) -> Item:
        """The GPU is idle in this time."""
        settings, rows = self._settings.get("loader", {}), block.rows
        is_pageable = settings.get("pin_memory") == "False"
        if sync := _sync(block):
            frame, waited_ns = sync
            idle_ns = block.ns - block.by_part_ns.get("gpu", 0)
            ns = min(waited_ns, idle_ns) * item.ns / block.by_part_ns["cpu"]
            return replace(
                item,
                facts=(Fact("syncs", frame=frame),),
                advice=Fact("no_sync", frame=frame, is_pageable=is_pageable),
                saving_ns=(ns, ns) if block.steps.job.id.rank is None else None,
                place=item.place or Place(stack=Stack((frame,))),
            )
        copying_ns = rows["dur_ns"][(rows["phase"] == Phase.COPY) & (block.parts == "cpu")].sum()
        if is_pageable and copying_ns > T.LEADER_SHARE * block.by_part_ns["cpu"]:
            return replace(item, advice=Fact("pin"))
        gpus = block.contrast.scope.gpus.values()
        near = [cpu for x in gpus for cpu in self._settings.get(x, {}).get("near_cpus", "").split()]
        if near and self._allowed and set(near).isdisjoint(self._allowed):
            return replace(item, advice=Fact("near_gpu", allowed=self._allowed, near=near))
        return replace(item, advice=Fact("feed_gpu", frame=item.place and item.place.frame))


def _sync(block: StepBlock) -> tuple[str, float] | None:
    """The line in which the host waits for the GPU, and for how long. It is there while the GPU
    works and never after, though the GPU is often idle."""
    c, rows = block.contrast, block.contrast.slow.rows
    others = tuple(state for state in State if state != State.GPU)
    busy, idle = (
        c.stacks(Focus(states, View.WAITER)).by(lambda x: [x.frames[x.own]] if x else [])
        for states in ((State.GPU,), others)
    )
    is_idle = (rows["state"] != State.GPU) & (rows["activity"] != Activity.LOADING)
    is_in_most = len(np.unique(rows["span"][is_idle])) > T.DOMINANT_SHARE * len(c.slow.sample)
    if not (is_in_most and (frame := max(busy, key=busy.__getitem__, default=None))):
        return None
    is_long = busy[frame] > T.LEADER_SHARE * sum(busy.values())
    is_wait = is_long and idle.get(frame, 0) < T.MINOR_SHARE * min(busy[frame], sum(idle.values()))
    return (frame, busy[frame]) if is_wait else None
