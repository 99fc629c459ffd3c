import os

import pytest
from support import Steal, cannot_run

from tailcause.collect.bpf import loader
from tailcause.collect.bpf.kernel import BpfError
from tailcause.lab.rig import Unavailable, open_rig


@pytest.fixture(scope="session")
def ebpf():
    try:
        loaded = loader.load()
    except BpfError as error:
        cannot_run(f"no eBPF: {error}")
    loaded.close()
    if loaded.failures:
        cannot_run(f"probes are missing: {loaded.failures}")
    if len(os.sched_getaffinity(0)) < 2:
        cannot_run("kernel tests need two CPUs")


@pytest.fixture
def rig():
    with open_rig(life_s=180) as opened:
        yield opened


def pytest_collection_modifyitems(items):
    """A live test that fails while the hypervisor takes a CPU has met an unplanned fault."""
    for item in (item for item in items if item.get_closest_marker("live")):
        item.add_marker(
            pytest.mark.flaky(reruns=2, condition=lambda _, item=item: bool(item.steal))
        )


def _skip_if_unavailable():
    try:
        return (yield)
    except Unavailable as error:
        cannot_run(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    item.steal = Steal()
    return (yield from _skip_if_unavailable())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skip_if_unavailable())
