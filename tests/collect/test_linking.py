"""Our loader beside libbpf, which is the reference: both must give the kernel the same code."""

import ctypes as c
import os
import struct
from contextlib import closing

import pytest
from support import cannot_run

from tailcause.collect.bpf import btf, loader
from tailcause.collect.bpf.btf import Btf, Kind
from tailcause.collect.bpf.compiled import Compiled
from tailcause.collect.bpf.fields import INSTRUCTION, NO_SUCH_HELPER, Fields, Question, Use
from tailcause.collect.bpf.kernel import BpfError

CALL, WIDE_LOAD, MAP_REGISTERS = (0x85, 0x10), 0x18, (1, 2)
LOAD_8_BYTES, LOAD_4_BYTES, MOVE, DEAD_END = 0x79, 0x61, 0xB7, (0x85, 0, 0, NO_SUCH_HELPER)


def functions(code, map_names):
    """In the order of their first calls, with no descriptor or distance left in them."""
    instructions = list(INSTRUCTION.iter_unpack(code))
    callees = {at: at + 1 + one[3] for at, one in enumerate(instructions) if one[:2] == CALL}
    order, found = [0], []
    for start in order:
        end = min(at for at in (*callees.values(), len(instructions)) if at > start)
        for at in range(start, end):
            operation, registers, offset, constant = instructions[at]
            if at in callees:
                if callees[at] not in order:
                    order.append(callees[at])
                constant = order.index(callees[at])
            elif operation == WIDE_LOAD and registers >> 4 in MAP_REGISTERS:
                constant = map_names[constant]
            found.append((operation, registers, offset, constant))
    return found


def linked_by_libbpf(names):
    try:
        library = c.CDLL("libbpf.so.1")
    except OSError:
        cannot_run("libbpf1 is not installed")

    def call(name, *arguments, gives=c.c_void_p):
        (function := getattr(library, f"bpf_{name}")).restype = gives
        return function(*(c.c_void_p(x) if isinstance(x, int) else x for x in arguments))

    def each(kind):
        one = 0
        while one := call(f"object__next_{kind}", opened, one):
            yield call(f"{kind}__name", one, gives=c.c_char_p).decode(), one

    opened = call("object__open_file", bytes(loader._OBJECT), 0)
    try:
        for name, program in each("program"):
            call("program__set_autoload", program, int(name in names))
        assert call("object__load", opened, gives=c.c_int) == 0
        map_names = {
            call("map__fd", one, gives=c.c_int): name[max(name.find("."), 0) :]
            for name, one in each("map")
        }
        return {
            name: functions(
                c.string_at(call("program__insns", one), 8 * call("program__insn_cnt", one)),
                map_names,
            )
            for name, one in each("program")
            if name in names
        }
    finally:
        call("object__close", opened)


def test_every_instruction_is_as_libbpf_would_have_it(ebpf):
    with closing(loader.load()) as loaded:
        names = {name for name, program in loaded.object.programs.items() if program.is_loaded}
    compiled = Compiled(loader._OBJECT)
    fields, maps = Fields(compiled.btf, btf.of_kernel()), list(compiled.maps(0))
    ours = {name: functions(compiled.link(name, fields, maps.index).code, maps) for name in names}
    assert len(ours) > 30
    assert ours == linked_by_libbpf(names)


def test_closing_leaves_no_descriptor_open(ebpf):
    before = os.listdir("/proc/self/fd")
    loader.load().close()
    assert os.listdir("/proc/self/fd") == before


U64, U32, S32 = 1, 2, 3


def types(*structs):
    """BTF with three integers, and then structs: a name, and members (name, type, bit offset)."""
    texts, words = bytearray(1), []

    def text(name):
        if name and f"\0{name}\0".encode() not in texts:
            texts.extend(f"{name}\0".encode())
        return texts.index(f"\0{name}\0".encode()) + 1 if name else 0

    for name, size, sign in (("u64", 8, 0), ("u32", 4, 0), ("s32", 4, 1)):
        words += text(name), Kind.INTEGER << 24, size, sign << 24 | 8 * size
    for name, *members in structs:
        words += text(name), 1 << 31 | Kind.STRUCT << 24 | len(members), 64
        words += (x for member, *rest in members for x in (text(member), *rest))
    size = 4 * len(words)
    header = struct.pack("HBB5I", 0xEB9F, 1, 0, 24, 0, size, size, len(texts))
    return Btf(header + struct.pack(f"{len(words)}I", *words) + texts)


def corrected(operation, question, *kernel_structs):
    """An instruction about `task.flags`, which the probes declare as a u64 at offset 0."""
    code = bytearray(INSTRUCTION.pack(operation, 0, 0, 0))
    fields = Fields(types(("task___ours", ("flags", U64, 0))), types(*kernel_structs))
    fields.correct(code, 0, Use(4, "0:0", question))
    return INSTRUCTION.unpack(code)


@pytest.mark.parametrize(
    ("structs", "wanted"),
    [
        ([("task", ("pid", U64, 0), ("flags", U64, 128))], (LOAD_8_BYTES, 0, 16, 0)),
        ([("", ("flags", U64, 64)), ("task", ("", 4, 128))], (LOAD_8_BYTES, 0, 24, 0)),
        ([("task", ("flags", U32, 32))], (LOAD_4_BYTES, 0, 4, 0)),
        ([("task", ("flags", S32, 32))], DEAD_END),
        ([("task", ("renamed", U64, 0))], DEAD_END),
        ([("", ("low", U32, 0)), ("task", ("flags", 4, 0))], DEAD_END),
        ([("task", ("other", U64, 0)), ("task", ("flags", U64, 64))], (LOAD_8_BYTES, 0, 8, 0)),
    ],
    ids=["moved", "nameless", "narrower", "signed", "gone", "now a struct", "namesake"],
)
def test_a_field_in_another_kernel(structs, wanted):
    assert corrected(LOAD_8_BYTES, Question.OFFSET, *structs) == wanted


def test_a_bit_field_across_a_word_boundary_is_loaded_whole():
    task = ("task", ("flags", U32, 5 << 24 | 94))
    asked = (Question.OFFSET, Question.SIZE, Question.LEFT_SHIFT, Question.RIGHT_SHIFT)
    assert [corrected(MOVE, question, task)[3] for question in asked] == [8, 8, 29, 59]


def test_namesakes_that_disagree_are_refused():
    structs = ("task", ("flags", U64, 0)), ("task", ("flags", U64, 64))
    with pytest.raises(BpfError, match="two types named task"):
        corrected(LOAD_8_BYTES, Question.OFFSET, *structs)
