"""What the hooks say of a job's settings, and of its own step numbers."""

import pytest
from hooked import hooked

from tailcause.model.notes import Settings
from tailcause.model.tables import Activity, Fetched

JOB = """
import torch
from torch.utils.data import DataLoader
torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
forward = torch.compile(lambda x: model(x).sum(), backend="eager", dynamic=False)
validation = DataLoader(torch.ones(6, 4), batch_size=3, pin_memory=False)
for iter_num, x in enumerate(DataLoader(torch.ones(20, 4), batch_size=8), 500):
    forward(x).backward()
    optimizer.step()
    with torch.no_grad():
        [model(other) for other in validation]
"""
RESUMED = """
import torch
def main():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    state = optimizer.state_dict()
    for at, one in enumerate(model.parameters()):
        moments = {name: torch.zeros_like(one) for name in ("exp_avg", "exp_avg_sq")}
        state["state"][at] = {"step": torch.tensor(70.0), **moments}
    optimizer.load_state_dict(state)
    for _ in range(3):
        model(torch.ones(4)).backward()
        optimizer.step()
step = 10  # not a counter, as the second step shows
main()
"""


@pytest.mark.slow
def test_the_training_loader_the_threads_and_the_failed_guard_are_reported(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    seen = hooked("job.py", cwd=tmp_path)
    settings = {one.of: one.values for one in seen.telemetry.all(Settings)}
    assert (settings["loader"]["batch_size"], settings["loader"]["num_workers"]) == ("8", "0")
    assert settings["threads"]["count"] == "1"
    assert "expected 8, actual 4" in settings["recompiled"]["guard"]
    assert (seen.spans("train_step")["step"] - 1).tolist() == [500, 501, 502]
    samples = [int(x) - Fetched.BATCH for x in seen.activities(Activity.LOADING)["value"] if x]
    assert samples == [8, 3, 3, 8, 3, 3, 4, 3, 3]


@pytest.mark.slow
def test_a_resumed_optimizer_gives_the_step_numbers(tmp_path):
    (tmp_path / "job.py").write_text(RESUMED)
    assert (hooked("job.py", cwd=tmp_path).spans("train_step")["step"][1:] - 1).tolist() == [72, 73]
