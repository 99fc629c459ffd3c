"""How `run` gets its hooks into a job, and what they write. The frameworks here are stand-ins."""

import sys
import textwrap

import numpy as np
import pytest
from hooked import hooked
from support import cli

import tailcause
from tailcause.instrument.frameworks import serving, training
from tailcause.model.tables import Activity, SpanSource

MARKS = """
import json, sys, time
from time import monotonic_ns as now
from _tailcause_run.instrument.frameworks import marks
"""
# As much of Trainer as its hook needs.
TRAINER = """
import time
class CallbackHandler:
    def on_train_begin(self): pass
    def on_step_begin(self): pass
    def on_step_end(self): pass
class Trainer:
    def evaluate(self): pass
    def _save_checkpoint(self): pass
    def save_model(self): pass
    def train(self):
        events = CallbackHandler()
        events.on_train_begin()
        for _ in range(3):
            events.on_step_begin()
            events.on_step_end()
        return "trained"
"""
TRAIN = "import json, transformers.trainer as t; print(json.dumps(t.Trainer().train()))"


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def with_trainer(folder, text=TRAINER):
    write(folder, **{"transformers.__init__": "__version__ = '99.1'", "transformers.trainer": text})
    return folder


def marked(folder, code):
    return hooked("-c", MARKS + textwrap.dedent(code), cwd=folder)


def test_a_framework_is_hooked_after_its_import(tmp_path):
    seen = hooked("-c", TRAIN, cwd=with_trainer(tmp_path))
    assert (seen.said, seen.counts, seen.notice) == ("trained", {"train_step": 3}, "")
    assert set(seen.rows("spans")["source"]) == {SpanSource.STEP_HOOK}
    assert seen.rows("spans")["is_first"].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("names", "count"), [("all", 0), ("jax, Transformers", 0), ("torch,jax", 3), ("", 3)]
)
def test_hooks_can_be_turned_off(tmp_path, names, count):
    seen = hooked("-c", TRAIN, cwd=with_trainer(tmp_path), TAILCAUSE_SKIP_HOOKS=names)
    assert (seen.said, len(seen.rows("spans")), seen.notice) == ("trained", count, "")


def test_no_framework_is_imported_and_the_jobs_sitecustomize_runs(tmp_path):
    write(tmp_path, sitecustomize="import builtins; builtins.customized = True")
    code = "import json, sys; print(json.dumps([customized, list(sys.modules), sys.path]))"
    customized, modules, path = hooked("-c", code, cwd=tmp_path, PYTHONPATH=str(tmp_path)).said
    assert customized
    frameworks = {module.partition(".")[0] for module in training.HOOKS | serving.HOOKS}
    assert not (frameworks - set(sys.stdlib_module_names) | {"tailcause"}) & set(modules)
    assert not any("inject" in entry for entry in path)


def test_a_framework_that_the_jobs_sitecustomize_imports_is_hooked(tmp_path):
    write(with_trainer(tmp_path), sitecustomize="import transformers.trainer")
    assert hooked("-c", TRAIN, cwd=tmp_path, PYTHONPATH=str(tmp_path)).counts == {"train_step": 3}


def test_a_hooked_module_has_its_own_loader_and_its_own_errors(tmp_path):
    write(with_trainer(tmp_path), jax="raise ImportError('no jaxlib')")
    code = """
        import importlib.util
        assert importlib.util.find_spec("transformers.trainer")
        from transformers import trainer
        try:
            import jax
        except ImportError as error:
            loader = trainer.__spec__.loader
            print(json.dumps([str(error), type(loader).__name__, sorted(vars(loader))]))
    """
    seen = marked(tmp_path, code)
    assert (seen.said, seen.notice) == (["no jaxlib", "SourceFileLoader", ["name", "path"]], "")


def test_a_hook_steps_aside_whole_where_an_attribute_is_missing(tmp_path):
    seen = hooked("-c", TRAIN, cwd=with_trainer(tmp_path, TRAINER.replace("save_model", "store")))
    assert (seen.said, seen.counts, seen.stderr) == ("trained", {}, "")
    assert "transformers.trainer (99.1: AttributeError) and was turned off" in seen.notice


@pytest.mark.parametrize("module", training.HOOKS)
def test_every_hook_steps_aside_from_a_module_that_it_does_not_know(tmp_path, module):
    parts = module.split(".")
    write(tmp_path, **{".".join([*parts[:n], "__init__"]): "" for n in range(1, len(parts) + 1)})
    seen = hooked("-c", f"import {module}; print(1)", cwd=tmp_path)
    assert (seen.said, seen.stderr) == (1, "")
    assert f"the {training.HOOKS[module][0]} hook does not support {module} (" in seen.notice


@pytest.mark.parametrize("handlers", ["lambda only: 1, None", "None, lambda *_: 1 / 0"])
def test_a_hook_that_fails_in_a_call_steps_aside_once(tmp_path, handlers):
    code = f"""
        from _tailcause_run.instrument.frameworks.training.wrapping import Hook
        calls, hook = [], Hook("future", "json", lambda: calls.append("gave up"))
        add = hook.around(lambda a, b: a + b, {handlers})
        other = hook.around(abs, calls.append)
        print(json.dumps([add(1, b=2), add(3, 4), other(-1), calls]))
    """
    seen = marked(tmp_path, code)
    assert (seen.said, seen.stderr) == ([3, 7, 1, ["gave up"]], "")
    assert seen.notice.count("the future hook") == 1


def test_run_says_that_a_hook_stepped_aside(tmp_path):
    write(tmp_path, jax="__version__ = '99.1'")
    job = "import jax, tailcause\nfor _ in range(30):\n with tailcause.span('step'): pass"
    done = cli("run", "--no-ebpf", "-o", "r", "--", sys.executable, "-c", job, cwd=tmp_path)
    assert done.returncode == 0
    assert "the jax hook does not support jax (99.1" in " ".join(done.stderr.split())
    assert tailcause.diagnose(tmp_path / "r").spans == 30


def test_events_reach_the_recorder(tmp_path):
    code = """
        start = now()
        marks.report_loading(start, start + 1, 0)
        for what in ("f (a.py:1)", "g" * 999, "f (a.py:1)"):
            marks.report_compiling(now(), now(), what)
        marks.report_preempting(start, start + 2, 10**9)
        marks.report_step("evaluation", start, start + 3, 5)
        marks.report_rank(2, 4)
        print(start)
    """
    seen = marked(tmp_path, code)
    times = ["start_ns", "end_ns"]
    assert seen.activities(Activity.LOADING)[times].tolist() == [(seen.said, seen.said + 1)]
    assert seen.compiled == ["f (a.py:1)", "g" * 255, "f (a.py:1)"]
    assert seen.activities(Activity.PREEMPTING)["value"].tolist() == [4095]
    assert seen.spans("evaluation")[[*times, "size"]].tolist() == [(seen.said, seen.said + 3, 5)]
    assert seen.ranks == [(2, 4)]


def test_a_launchers_rank_stands_and_nonsense_is_no_rank(tmp_path):
    code = MARKS + "marks.report_rank(%d, 4); marks.Step('step').end(); time.sleep(0.3)"
    assert hooked("-c", code % 2, cwd=tmp_path, RANK="1", WORLD_SIZE="4").ranks == [(1, 4)]
    assert hooked("-c", code % 4, cwd=tmp_path).ranks == []


def test_a_reply_is_joined_to_its_request_across_polls(tmp_path):
    code = """
        request = marks.Request("GET /")
        request.report_reply(request._start_ns + 1000, 77, request._start_ns + 2 * 10**6, 3)
        time.sleep(0.3)
        request.end()
    """
    (span,) = marked(tmp_path, code).spans("GET /")
    assert (span["first_byte_ns"], span["reply_bytes"], span["tokens"]) == (1000, 77, 3)
    assert span["first_token_ns"] == pytest.approx(2e6, abs=2)
    assert span["source"] == SpanSource.REQUEST_HOOK


@pytest.mark.parametrize(
    ("then", "is_open"),
    [
        ("pass", False),
        ("period.report_open('step')", True),
        ("period.report_open('step'); period.hide(now())", False),
        ("period.report_open('step'); period.drop()", False),
    ],
)
def test_the_time_after_a_step_looks_stuck_only_if_a_step_is_expected(tmp_path, then, is_open):
    code = f"""
        period = marks.Period()
        period.go_on("step")
        time.sleep(0.01)
        {then}
        time.sleep(0.3)
    """
    seen = marked(tmp_path, code)
    assert seen.counts == {"step": 1}
    assert bool(len(seen.rows("open_spans"))) == is_open


def test_texts_are_bounded(tmp_path):
    code = "[marks.report_compiling(now(), now(), str(n)) for n in range(5000)]"
    seen = marked(tmp_path, code)
    assert len(seen.compiled) == 5000
    assert len(np.unique(seen.compiled)) <= 4096


def test_no_hook_needs_tailcause_to_be_installed(tmp_path):
    modules = {
        f"{package.__name__}.{function}".rpartition(".")[0].replace("tailcause", "_tailcause_run")
        for package in (training, serving)
        for _, function in package.HOOKS.values()
    }
    code = f"import sys; sys.modules['tailcause'] = None; import {', '.join(modules)}; print(1)"
    seen = hooked("-c", code, cwd=tmp_path)
    assert (seen.said, seen.stderr) == (1, "")
