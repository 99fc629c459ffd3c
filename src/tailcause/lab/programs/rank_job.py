"""One rank of a data-parallel job. It mostly sleeps, as a host does while its GPU works."""

import os
import time

import torch
import torch.distributed as dist

from tailcause.lab.programs.common import main, ready
from tailcause.lab.programs.work import Log, Work, compute, grow_up

_GPU_S, _GRADIENT_BYTES = 0.036, 64_000


def train(folder: str, scratch: str, first_address: str) -> None:
    """Only whole steps are marked, so every rank's look equally slow."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"tcp://{first_address}:7004", rank=rank, world_size=size)
    work, log, gradients = Work(folder, scratch), Log(scratch), torch.zeros(_GRADIENT_BYTES // 4)
    grow_up(scratch)
    dist.barrier()
    ready()
    while True:
        with log.timed("train_step"):
            # The ranks take turns at the few CPUs that they share here.
            time.sleep(_GPU_S * rank / size)
            work.read(2, 0)
            compute(4)
            work.obey_knobs()
            time.sleep(_GPU_S * (1 - rank / size))
            dist.all_reduce(gradients)


if __name__ == "__main__":
    main(train)
