"""What the loops share: a model that keeps a GPU busy for about 20 ms a step, and its batches."""

import os
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..common import Knob, open_knobs, take
from ..work import compute
from . import Phase, marks

SAMPLES = range(1_000_000)
_BATCH, _WIDTH, _LAYERS, _LOAD_MS = 2048, 4096, 4, 2
_CYCLES_PER_MS = 1_800_000


class Harness:
    """Gives a loop its batches, its faults and its log."""

    def __init__(self) -> None:
        self._knobs, self._mark = open_knobs(os.environ["LAB_KNOBS"]), marks.open_log()
        self.is_capturing = False
        self.batch = torch.randn(_BATCH, _WIDTH // 2)
        self._ballast = torch.empty(1 << 28, device="cuda")  # a pass takes about a millisecond
        self._mark_loading()

    def _mark_loading(self) -> None:
        """In every loader, as frameworks make their own and have no callback for it."""
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        fetch = iterator.__next__

        def marked(loader: object) -> object:
            self.mark(Phase.DATA)
            batch = fetch(loader)
            self.mark(Phase.COPY)
            return batch

        iterator.__next__ = marked

    def mark(self, phase: Phase) -> None:
        if not self.is_capturing:
            self._mark(phase)

    def collate(self, samples: object) -> dict[str, torch.Tensor]:
        compute(_LOAD_MS + self._knobs[Knob.LOADER_WORK_MS])
        return {"x": self.batch}

    def loader(self, *, is_pinned: bool = False) -> Any:
        if is_pinned:
            self.batch = self.batch.pin_memory()
        return DataLoader(SAMPLES, collate_fn=self.collate)

    def obey_knobs(self) -> None:
        if ms := self._knobs[Knob.EXTRA_SLEEP_MS]:
            time.sleep(ms / 1000)
        for _ in range(int(self._knobs[Knob.EXTRA_KERNEL_MS])):
            self._ballast.sin_()
        if ms := take(self._knobs, Knob.LONG_KERNEL_MS):
            torch.cuda._sleep(int(ms * _CYCLES_PER_MS))


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, harness: Harness) -> None:
        super().__init__()
        self._harness = harness
        self.layers = torch.nn.Sequential(torch.nn.Linear(_WIDTH // 2, _WIDTH, device="cuda"))
        for _ in range(_LAYERS):
            self.layers.extend([torch.nn.GELU(), torch.nn.Linear(_WIDTH, _WIDTH, device="cuda")])

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        self._harness.mark(Phase.FORWARD)
        self._harness.obey_knobs()
        loss = self.layers(x).square().mean()
        self._harness.mark(Phase.OTHER)
        return {"loss": loss}
