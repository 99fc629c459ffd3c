"""A neighbour on a real GPU. It only submits work, and changes no setting."""

import torch

from .common import main, ready_then_pause  # relative, as tailcause may not be beside PyTorch

_WIDTH = 8192


def neighbour(load: str) -> None:
    """`load` is kernels, copies, or power: tensor cores at full tilt."""
    torch.set_num_threads(1)
    kind = torch.bfloat16 if load == "power" else torch.float32
    matrix = torch.randn(_WIDTH, _WIDTH, device="cuda", dtype=kind)
    on_host = torch.empty(_WIDTH, _WIDTH, dtype=kind, pin_memory=True)
    done = torch.cuda.Event(blocking=True)  # so that it takes no CPU from the job

    def work(count: int) -> None:
        for _ in range(count):
            if load == "copies":
                matrix.copy_(on_host, non_blocking=True)
            else:
                matrix @ matrix
        done.record()
        done.synchronize()

    work(1)
    ready_then_pause()
    while True:
        work(4)


if __name__ == "__main__":
    main(neighbour)
