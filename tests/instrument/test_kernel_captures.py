"""How `run --kernels` treats CUPTI, on a mock of PyTorch's CUDA build."""

import ctypes
import os
from unittest.mock import MagicMock

import pytest

from tailcause.instrument.frameworks.training import kernels

VARIABLE = "TEARDOWN_CUPTI"


def teardown_in_c():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(VARIABLE.encode())


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    ticks = iter(range(10**9, 10**12, 10**6))
    monkeypatch.setattr(kernels, "monotonic_ns", lambda: next(ticks))
    torch = MagicMock(at_stop=[])
    torch.version.cuda = "12.8"
    torch.autograd._profiler_enabled.return_value = False
    torch.cuda.is_initialized.return_value = True
    torch.cuda.is_current_stream_capturing.return_value = False
    profiler = torch.profiler.profile.return_value
    profiler.stop.side_effect = lambda: torch.at_stop.append(teardown_in_c())
    profiler.export_chrome_trace.side_effect = lambda path: open(path, "w").close()
    yield torch
    os.unsetenv(VARIABLE)


def steps(captures, count):
    for _ in range(count):
        captures.hook.call(captures.end_step)


@pytest.mark.parametrize(
    ("cuda", "by_user", "by_torch", "kind", "at_stop"),
    [
        ("12.6", None, None, "usual", [b"1"]),
        ("13.0", "0", None, "usual", [b"0"]),
        ("12.4", None, None, "unsafe", []),
        ("12.4", "1", None, "usual", [b"1"]),
        ("12.6", None, "0", "unsafe", []),
        (None, None, None, "usual", [None]),
    ],
)
def test_cupti_is_detached_or_never_attached(
    torch, tmp_path, monkeypatch, cuda, by_user, by_torch, kind, at_stop
):
    torch.version.cuda = cuda
    if by_user:
        monkeypatch.setenv(VARIABLE, by_user)
    captures = kernels.Captures(torch, str(tmp_path))
    if by_torch:
        monkeypatch.setenv(VARIABLE, by_torch)
    steps(captures, 40)
    assert [name.rpartition("-")[2] for name in os.listdir(tmp_path)] == [kind]
    assert torch.at_stop == at_stop


def test_jobs_own_profiler_meets_no_teardown_of_ours(torch, tmp_path):
    captures = kernels.Captures(torch, str(tmp_path))
    steps(captures, 40)
    captures.make_way()
    assert (torch.at_stop, teardown_in_c()) == ([b"1"], None)


def test_capture_does_not_end_inside_a_graph_capture(torch, tmp_path):
    captures = kernels.Captures(torch, str(tmp_path))
    steps(captures, 31)
    torch.cuda.is_current_stream_capturing.return_value = True
    steps(captures, 10)
    assert torch.profiler.profile.called
    assert torch.at_stop == []


def test_a_slowdown_is_captured_once_and_again_if_it_worsens(torch, tmp_path, monkeypatch):
    captures, now_ns = kernels.Captures(torch, str(tmp_path)), 10**9
    monkeypatch.setattr(kernels, "monotonic_ns", lambda: now_ns)
    counts = []
    for step_ms, count in [(50, 100), (500, 2), (55, 20), (100, 30), (110, 20), (200, 10)]:
        for _ in range(count):
            now_ns += step_ms * 10**6
            steps(captures, 1)
        counts.append(len(list(tmp_path.glob("*-slow"))))
    assert counts == [0, 0, 0, 1, 1, 2]
