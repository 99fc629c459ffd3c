"""What import-linter cannot see: that numbers and words stay where they belong."""

import ast
import re
from inspect import signature
from string import Formatter
from typing import get_args

import pytest
from support import ROOT

from tailcause.lab.faults import FAULTS
from tailcause.model import thresholds
from tailcause.model.causes import CAUSES, CauseName
from tailcause.report.phrases import PHRASES

ANALYSIS = ROOT / "src/tailcause/analysis"
TREES = {
    str(path.relative_to(ANALYSIS)): ast.parse(path.read_text()) for path in ANALYSIS.rglob("*.py")
}


def constants(kind):
    for name, tree in TREES.items():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.Constant)
                and type(node.value) in kind
                and node not in docstrings
            ):
                yield f"{name}:{node.lineno}", node.value


def test_the_rules_have_few_thresholds():
    """The published method's settings are a baseline, and the limits only bound the work."""
    apart = ("compare/correlation.py", "limits.py")
    numbers = [
        where
        for where, number in constants((int, float))
        if number not in (0, 0.5, 1, 2) and not where.startswith(apart)
    ]
    assert len(numbers) + len(list(filter(str.isupper, vars(thresholds)))) < 120


def test_the_analysis_has_no_sentence():
    assert [found for found in constants((str,)) if re.search(r"\w+ \w+ \w+", found[1])] == []


def test_every_shared_threshold_is_used():
    used = {n.attr for t in TREES.values() for n in ast.walk(t) if isinstance(n, ast.Attribute)}
    assert set(filter(str.isupper, vars(thresholds))) <= used


def test_every_phrase_is_used_and_every_fact_fills_its_phrase():
    assert PHRASES.keys() <= {text for _, text in constants((str,))}
    assert sum(len(entry.phrases) for entry in CAUSES.values()) == len(
        {key for entry in CAUSES.values() for key in entry.phrases}
    )
    calls = [n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.Call)]
    for call in (call for call in calls if getattr(call.func, "id", "") == "Fact"):
        given = {keyword.arg for keyword in call.keywords} | {"ns"}
        if isinstance(key := call.args[0], ast.Constant) and None not in given:
            if callable(phrase := PHRASES[key.value]):
                signature(phrase).bind(**{keyword.arg: None for keyword in call.keywords})
                continue
            fields = (field for _, field, _, _ in Formatter().parse(phrase) if field)
            assert {field.partition(".")[0] for field in fields} <= given, key.value


def test_the_registry_has_every_cause_and_every_rule():
    assert set(CAUSES) == set(get_args(CauseName))
    rules = {path.stem for path in (ANALYSIS / "rules").glob("[a-z]*.py")}
    assert {rule for entry in CAUSES.values() for rule in entry.rules} == rules


@pytest.mark.parametrize("name", CAUSES)
def test_a_cause_has_a_lab_fault_and_a_row_in_the_manual(name):
    assert f"| `{name}` |" in (ROOT / "docs/causes.md").read_text()
    cannot_be_injected = {"cpu_steal", "gpu_fault", "unknown"}
    assert name in {fault.cause for fault in FAULTS.values()} | cannot_be_injected
