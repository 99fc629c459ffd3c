"""What launchers tell a rank about itself, and how frameworks report its steps."""

from collections.abc import Mapping

from tailcause.model.notes import Rank

MEGATRON_STEP = (
    r"iteration\s+(?P<step>\d{1,15})/\s*\d+ \|.*?"
    r"elapsed time per iteration \((?:ms\): (?P<ms>[\d.]+)|s\): (?P<s>[\d.]+))"
)
# Best first: torchrun's workers under srun all inherit one SLURM_PROCID.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # a batch script has the first, but is no rank
]
_TORCHRUN = ("TORCHELASTIC_RUN_ID",)
_JOB_IDS = [("SLURM_JOB_ID", "SLURM_STEP_ID"), ("PMIX_NAMESPACE",), _TORCHRUN]
_AT, _LOOPBACK = "at-", ("localhost", "127.", "0.0.0.0:", "::1:", "[::1]:")


def rank_of(pid: int, environment: Mapping[str, str]) -> Rank | None:
    for names in _LAUNCHERS:
        rank, size = (environment.get(name, "") for name in names)
        if all(text.isascii() and text.isdigit() and len(text) < 8 for text in (rank, size)):
            return placed(pid, int(rank), int(size), environment)
    return None


def placed(pid: int, rank: int, size: int, environment: Mapping[str, str]) -> Rank:
    job = job_id(environment) or _meeting_place(environment)
    return Rank(pid, rank, size, job, environment.get("TAILCAUSE_GROUP", "")[:100])


def job_id(environment: Mapping[str, str]) -> str:
    """The same on every node of one launch, or empty."""
    for names in _JOB_IDS:
        if names == _TORCHRUN and environment.get(names[0]) == "none":  # its default
            return _meeting_place(environment)
        if names[0] in environment:
            # mpirun and torchrun may start their nodes in steps of their own.
            is_own_step = environment.keys().isdisjoint(("OMPI_COMM_WORLD_RANK", "RANK"))
            parts = [environment.get(name, "") for name in names[: 1 + is_own_step]]
            if restarts := environment.get("SLURM_RESTART_COUNT"):  # a requeued job keeps its id
                parts.append(f"restart{restarts}")
            return ".".join(parts)[:100]
    return ""


def _meeting_place(environment: Mapping[str, str]) -> str:
    """No two jobs listen on one address at a time, so it stands in for an id."""
    host, port = environment.get("MASTER_ADDR", ""), environment.get("MASTER_PORT", "")
    return f"{_AT}{host[:253]}:{port[:5]}" if host else ""


def is_local(job: str) -> bool:
    """Whether this id is a loopback address, which other hosts' jobs may have as well."""
    return job.startswith(tuple(_AT + host for host in _LOOPBACK))


def is_named(job: str) -> bool:
    """Whether a launcher gave this id, and so gave it to every rank."""
    return bool(job) and not job.startswith(_AT)


def without_address(job: str) -> str:
    """Only the port stays. An alias would have to be the same on every node, and so guessable."""
    return job if not job or is_named(job) or is_local(job) else f"{_AT}:{job.rpartition(':')[2]}"
