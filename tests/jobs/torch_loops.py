"""Plain PyTorch loops, none of which knows of tailcause."""

import copy
import gc
import itertools
import pickle
import queue
import sys
import threading
import time
import weakref
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it, in each fork
from parts import PAUSE_S, digest, run
from torch.utils.data import DataLoader, Dataset, IterableDataset

torch.set_num_threads(1)


class Rows(Dataset):
    def __init__(self, rows, wait_s=0.0):
        self.rows, self.wait_s = rows, wait_s

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        return torch.randn(4)


class Job:
    def __init__(self, optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1))
        self.optimizer = optimizer and optimizer(self.model.parameters(), lr=0.01)
        self.losses = []

    def loss(self, batch=None):
        loss = self.model(torch.randn(2, 4) if batch is None else batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def step(self, batch=None):
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        self.optimizer.step()

    def result(self):
        return digest(self.losses, torch.get_rng_state().tolist())


def loader(batches, wait_s=0.0, **options):
    return DataLoader(Rows(2 * batches, wait_s / 2), batch_size=2, shuffle=True, **options)


def epochs(**options):
    job, batches = Job(), loader(5, 0.01, **options)
    for _ in range(2):
        for batch in batches:
            job.step(batch)
        time.sleep(PAUSE_S)
    return job.result()


def workers():
    return epochs(num_workers=1)


def persistent_workers():
    return epochs(num_workers=1, persistent_workers=True)


def nested_loaders(**options):
    class Outer(IterableDataset):
        def __iter__(self):
            yield from loader(6, 0.01)

    job = Job()
    for batch in DataLoader(Outer(), batch_size=None, **options):
        job.step(batch)
    return job.result()


def loader_in_a_worker():
    return nested_loaders(num_workers=1)


def two_loaders():
    job = Job()
    for _ in range(2):
        for one, other in zip(loader(4), loader(9), strict=False):
            job.step(one + other)
    return job.result()


def prefetching_thread():
    job, ready = Job(), queue.Queue(2)
    batches = DataLoader(torch.ones(8, 4), generator=torch.Generator())  # no race for the RNG
    threading.Thread(target=lambda: [ready.put(batch) for batch in batches]).start()
    for _ in range(8):
        job.step(ready.get())
    return job.result()


def accumulation():
    job = Job()
    for index, batch in enumerate(loader(14)):  # and two are left over
        job.loss(batch).backward()
        if index % 3 == 2:
            job.optimizer.step()
            job.optimizer.zero_grad()
    time.sleep(PAUSE_S)
    return job.result()


def accumulation_read_ahead():
    job, batches = Job(), iter(loader(12))
    while group := list(itertools.islice(batches, 3)):
        for batch in group:
            job.loss(batch).backward()
        job.optimizer.step()
    return job.result()


def gan(batches=None, every=1):
    critic, generator = Job(), Job()
    for index, batch in enumerate(batches or loader(10)):
        critic.step(batch)
        if index % every == 0:
            time.sleep(0.01)
            generator.step(batch)
    return [critic.result(), generator.result()]


def gan_without_loader():
    return gan([None] * 10)


def gan_with_a_rare_generator():
    return gan(every=4)


def optimizer_changed():
    job = Job()
    first, second = job.optimizer, torch.optim.Adam(job.model.parameters())
    for index in range(10):
        job.optimizer = first if index < 5 else second
        job.step()
    return job.result()


def nested_optimizers():
    class Twice(torch.optim.SGD):
        def step(self):
            inner.step()
            super().step()

    job = Job(Twice)
    inner = torch.optim.SGD(job.model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 2)
    for _ in range(6):
        job.step()
        schedule.step()
    return job.result()


def lbfgs():
    job = Job(torch.optim.LBFGS)

    def closure():
        job.optimizer.zero_grad()
        (loss := job.loss()).backward()
        return loss

    for _ in range(4):
        job.optimizer.step(closure)
    return job.result()


def skipped_by_the_scaler():
    job, scaler = Job(), torch.amp.GradScaler("cpu")
    for index in range(8):
        job.optimizer.zero_grad()
        scaler.scale(job.loss() * (float("inf") if index in (2, 3) else 1)).backward()
        scaler.step(job.optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**14
    return job.result()


def no_optimizer():
    job = Job(None)
    for batch in loader(6):
        job.loss(batch).backward()
    return job.result()


def inference():
    job = Job(None)
    next(iter(loader(3)))
    held = iter(loader(3))
    next(held)
    time.sleep(PAUSE_S)
    with torch.no_grad():
        for batch in loader(7, 0.01):
            torch.save(job.loss(batch), "result.pt")
    time.sleep(PAUSE_S)
    return job.result()


def inference_left_early():
    job = Job(None)
    for index, batch in enumerate(loader(20, 0.02)):
        job.loss(batch)
        if index == 5:
            break
    time.sleep(PAUSE_S)
    return job.result()


def interrupted(between, batches=None):
    job = Job()
    for index, batch in enumerate(batches or loader(9)):
        job.step(batch)
        if index in (2, 5):
            between(job)
    return job.result()


def validation():
    def validate(job):
        for batch in loader(4, PAUSE_S / 4):
            with torch.no_grad():
                job.loss(batch)

    return interrupted(validate)


def validation_left_early():
    def validate(job):
        for batch, _ in zip(loader(40, PAUSE_S / 4), range(3), strict=False):
            job.loss(batch)

    return interrupted(validate)


def validation_from_an_endless_loader():
    batches = iter(loader(40, PAUSE_S / 4))
    return interrupted(torch.no_grad()(lambda job: [job.loss(next(batches)) for _ in range(4)]))


def validation_without_loader():
    def validate(job):
        job.model.eval()
        time.sleep(PAUSE_S)
        job.model.train()

    return interrupted(validate, [None] * 9)


def frozen_layer():
    return interrupted(lambda job: job.model[1].eval())


class SlowToSave:
    def __reduce__(self):
        time.sleep(PAUSE_S)
        return int, ()


def checkpoints():
    def save(job):
        pickle.dumps(torch.ones(2))
        torch.save([job.model, job.optimizer, SlowToSave()], "checkpoint.pt")

    return [interrupted(save), Path("checkpoint.pt").read_bytes().count(b"tailcause")]


def stall():
    return interrupted(lambda job: time.sleep(PAUSE_S))


def left_with_a_batch_in_hand():
    job, batches = Job(), iter(loader(9))
    for index, batch in enumerate(batches):
        if index == 5:
            break
        job.step(batch)
    time.sleep(PAUSE_S)
    return job.result()


def stuck_in_backward():
    job = Job()
    for index in range(5):
        loss = job.loss()
        loss.register_hook(lambda _, is_late=index == 3: time.sleep(2 * PAUSE_S * is_late))
        loss.backward()
        job.optimizer.step()
    return job.result()


def pickles():
    job, batches = Job(), loader(3)
    for batch in batches:
        job.step(batch)
    job.model.eval()
    things = [job.optimizer.state_dict(), batches, torch.save, torch.autograd.backward]
    copy.deepcopy(job.optimizer).step()
    names = [sorted(vars(each)) for each in (job.model, job.optimizer, batches, iter(batches))]
    return [names, digest(pickle.dumps(things))]


def nothing_is_kept_alive():
    gc.disable()
    job, batches = Job(), iter(loader(5))
    for _ in range(3):
        job.step(batch := next(batches))
    job.model.eval()
    held = list(map(weakref.ref, (batch, batches, job.model, job.optimizer, job.model[0].weight)))
    del job, batch, batches
    gc.collect()
    return [each() is None for each in held]


def errors():
    job, found = Job(), []
    broken = DataLoader(Rows(4, wait_s=-1))
    for call in (lambda: next(iter(broken)), torch.ones(1).backward, lambda: job.optimizer.step(1)):
        job.step()
        try:
            call()
        except Exception as error:
            found.append(repr(error))
    job.step()
    return found


def sharded_groups():
    """As DeepSpeed's ZeRO, which steps the job's optimizer once for each group."""
    Path("deepspeed/runtime").mkdir(parents=True)
    Path("deepspeed/runtime/engine.py").write_text(
        "class DeepSpeedEngine:\n"
        "    def _take_model_step(self, lr_kwargs):\n"
        "        for _ in range(3):\n"
        "            self.optimizer.step()\n"
    )
    sys.path.insert(0, str(Path.cwd()))
    from deepspeed.runtime.engine import DeepSpeedEngine

    job, engine = Job(), DeepSpeedEngine()
    engine.optimizer = job.optimizer
    for batch in loader(6):
        job.loss(batch).backward()
        engine._take_model_step(None)
    return job.result()


if __name__ == "__main__":
    run(
        *(epochs, workers, persistent_workers, nested_loaders, two_loaders, prefetching_thread),
        *(loader_in_a_worker, accumulation, accumulation_read_ahead),
        *(gan, gan_without_loader, gan_with_a_rare_generator, optimizer_changed),
        *(nested_optimizers, lbfgs, skipped_by_the_scaler, sharded_groups),
        *(no_optimizer, inference, inference_left_early),
        *(validation, validation_left_early, validation_from_an_endless_loader),
        *(validation_without_loader, frozen_layer, checkpoints, stall),
        *(left_with_a_batch_in_hand, stuck_in_backward, pickles, nothing_is_kept_alive, errors),
    )
