"""The entries of `phrases.PHRASES` whose words depend on a job's settings."""

from collections.abc import Sequence

from tailcause.model import units

_STARTING = {
    "process_start": "set-up",
    "imports": "imports",
    "weights": "reading files",
    "cuda_init": "starting CUDA",
    "compiling": "compiling",
    "first_work": "the first step",
}
_VERBS = {"evaluation": "evaluate", "checkpoint": "save"}


def less_often(
    part: str, every: int, times: int, frame: str | None, changes: Sequence[tuple[str, str, str]]
) -> str:
    verb = _VERBS.get(part) or (f"run {frame}" if frame else "do that work")
    settings = "; ".join(f"{name}={new}, not {now}" for name, now, new in changes)
    return f"{verb} every {every * times:,} steps, not {every:,}{settings and ': '}{settings}"


def more_workers(
    count: int, workers: int, needs_lasting: bool, is_iterable: bool, exceeds_cpus: bool
) -> str:
    words = f"give the loader num_workers={count}, not {workers}"
    words += ", and persistent_workers=True" if needs_lasting else ""
    words += "; they mostly wait, so they may outnumber the CPUs" if exceeds_cpus else ""
    if is_iterable and not workers:
        words += "; its IterableDataset must then split its items by get_worker_info()"
    return words


def load_less(frame: str | None, workers: int | None = None, cpus: float | None = None) -> str:
    words = f"do less work per item in {frame}" if frame else "load less data per batch"
    if cpus:
        return (
            f"{words}, or give the job more than {_cpus(cpus)}, which it already fills with "
            f"num_workers={workers}"
        )
    return words if workers is not None else f"{words}, or load batches ahead in other processes"


def _cpus(count: float) -> str:
    return f"{count:.3g} CPU{'' if count == 1 else 's'}"


def fewer_threads(count: int, cpus: float, ranks: int, is_quota: bool, is_by_variable: bool) -> str:
    wanted = max(int(cpus), 1)
    how = (
        f"set OMP_NUM_THREADS={wanted}"
        if is_by_variable
        else f"call torch.set_num_threads({wanted})"
    )
    whose = f"each of the {ranks} ranks here" if ranks > 1 else "the job"
    has = f"a quota of {_cpus(cpus)}" if is_quota else _cpus(cpus)
    return f"{how}: PyTorch runs {count} threads, and {whose} has {has}"


def steady_guard(guard: str) -> str:
    if "size mismatch" in guard or ".size()" in guard:
        return f"give the compiled code one shape, by padding or drop_last=True ({guard})"
    return (
        f"pass the changing value to the compiled code as a tensor, or keep it constant ({guard})"
    )


def no_sync(frame: str, is_pageable: bool) -> str:
    pinning = "pin_memory=True (it is False) and " if is_pageable else ""
    return (
        f"do not wait for the GPU in {frame}: read results every 50 steps, and copy batches with "
        f"{pinning}non_blocking=True"
    )


def near_gpu(allowed: Sequence[str], near: Sequence[str]) -> str:
    own, wanted = (units.runs(int(x) for x in cpus if x.isdecimal()) for cpus in (allowed, near))
    return f"run the job on its GPU's NUMA node: taskset -c {','.join(wanted)}, not {','.join(own)}"


def every(every: int) -> str:
    return f"every {every:,} steps" if every > 1 else "after every step"


def starting(phase: str, ns: float) -> str:
    return f"{units.long_duration(ns)} for {_STARTING[phase]}"


def feed_gpu(frame: str | None) -> str:
    if frame:
        return f"do less in {frame}, as the GPU waits for it"
    return "use larger batches, or torch.compile, as the GPU waits for the host to launch work"
