"""A PyTorch loop: on the CPU, on a GPU if there is one, or as one of torchrun's ranks."""

import multiprocessing
import os
import threading
import time

import settings
import torch


def log_metrics() -> None:
    while True:
        sum(n * n for n in range(int(settings.number("LOGGED"))))
        time.sleep(0.002)


def log_elsewhere() -> None:
    os.sched_setaffinity(0, {int(settings.number("OTHER_CPU"))})
    log_metrics()


if settings.number("LOG_IN_PROCESS"):
    multiprocessing.Process(target=log_elsewhere, daemon=True).start()
elif settings.number("LOGGED"):
    threading.Thread(target=log_metrics, daemon=True).start()
device, rank = "cuda" if torch.cuda.is_available() else "cpu", int(os.environ.get("RANK", -1))
width, rows = (4096, 2048) if device == "cuda" else (384, 96)
layers = [torch.nn.Linear(width, width, device=device) for _ in range(4)]
model = torch.nn.Sequential(*layers)
if rank >= 0:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, batch = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(rows, width).to(device)
settings.start_up()
end = time.monotonic() + settings.number("LENGTH_S")
is_over = torch.zeros(1)
while not is_over:
    if rank != 0:
        settings.back_off()
    settings.remember()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    is_over.fill_(time.monotonic() > end)
    if rank >= 0:
        torch.distributed.all_reduce(is_over)
