import pytest

from tailcause.collect import syscalls
from tailcause.collect.syscalls import Operand
from tailcause.model.tables import Call


@pytest.mark.parametrize(
    ("machine", "futex", "getpid"), [("x86_64", 202, 39), ("aarch64", 98, 172)]
)
def test_every_call_has_a_name_and_a_wait_has_its_kind(machine, futex, getpid):
    calls = syscalls.by_number(machine)
    assert calls[futex] == ("futex", Call.FUTEX, Operand.NONE)
    assert calls[getpid] == ("getpid", Call.OTHER, Operand.NONE)


def test_every_listed_wait_is_a_real_call():
    listed = {name for names in syscalls._CALLS.values() for name in names.split()}
    assert listed <= {call.name for call in syscalls.by_number("x86_64").values()}


def test_what_is_not_known_is_not_guessed():
    assert syscalls.by_number("riscv64") == {}
    assert (syscalls.name(-1), syscalls.name(5000)) == ("", "system call 5000")
