"""Injects a few strong faults, and shows each beside what was diagnosed."""

import http.client
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TextIO

from tailcause._api import diagnose
from tailcause.lab.faults import FAULTS
from tailcause.lab.rig import Unavailable, open_rig
from tailcause.lab.score import incident_during
from tailcause.lab.stage import Stage, stop_recorder
from tailcause.lab.trials import Trial, inject
from tailcause.model.findings import Profile
from tailcause.report import profiles
from tailcause.report.page import Page
from tailcause.report.terminal import show_incident

# Each fault, what it is, and the name of the process that causes it.
_SHOWN = [
    ("cpu_hog", "another process on the job's CPU", "transcode"),
    ("quota", "a CPU quota on the job's cgroup", ""),
    ("bridged_flood", "a bulk upload from another namespace, over the job's uplink", "backup"),
    ("disk_reader", "another process flooding the job's disk", "indexer"),
    ("more_work", "more work in the job's own code", ""),
]
_PROGRAM = Path(__file__).parent / "programs/unedited/shop.py"
_REQUESTS, _PAUSE_MS = 120, 15


def run_demo(say: Callable[[str], None], stream: TextIO) -> None:
    injected = []
    with open_rig(life_s=120) as rig:
        say("Starting a workload that reads, computes and calls a service.")
        stage = Stage(rig, "loop", name="demo-job")
        recorder = stage.record(rig.scratch / "demo.rec")
        for number, (fault, text, name) in enumerate(_SHOWN, 1):
            say(f"[{number}/{len(_SHOWN)}] Injecting {text}.")
            trial = Trial([fault], length_s=2, strength=0.8, quiet_s=3)
            try:
                inject(stage, trial, name)
                injected.append((trial, text, name))
            except Unavailable as error:
                say(f"Skipped: {error}.")
        time.sleep(1.5)
        stop_recorder(recorder)
        findings = diagnose(rig.scratch / "demo.rec")

    page, right = Page(stream), 0
    say("Running an unmodified web server, with and without a slow line of code.")
    try:
        _show_gain(page)
    except Unavailable as error:
        say(f"Skipped: {error}.")
    for trial, text, name in injected:
        cause = FAULTS[trial.faults[0]].cause
        who = f" ({name}, pid {trial.culprits[0]})" if name else ""
        page.line(("injected: ", "bold"), f"{cause}, {text}{who}")
        if incident := incident_during(findings, trial):
            show_incident(page, incident)
            right += incident.causes[0].cause == cause
        else:
            page.line("no incident was found")
        page.line()
    page.line((f"{right} of {len(injected)} injected faults were diagnosed correctly.", "bold"))
    for text in findings.unobserved:
        page.line((f"not observed: {text}", "dim"))


def _profile(pause_ms: float) -> Profile:
    with open_rig(life_s=60) as rig:
        run = [sys.executable, "-m", "tailcause", "run", "-o", str(rig.scratch / "rec"), "--"]
        command = [*run, sys.executable, str(_PROGRAM), str(_REQUESTS), str(pause_ms)]
        server = rig.start(command, cpus=rig.allowed_cpus)
        assert server.popen.stdout
        if not (port := server.popen.stdout.readline().strip()):
            raise Unavailable(f"the server did not start: {server.last_error()}")
        for _ in range(_REQUESTS):
            with closing(http.client.HTTPConnection("127.0.0.1", int(port))) as link:
                link.request("GET", "/")
                link.getresponse().read()
        server.popen.wait()
        return profiles.costliest(diagnose(rig.scratch / "rec").profiles)[0]


def _show_gain(page: Page) -> None:
    """Names the line that a program waits in, and tests the predicted gain."""
    before, after = _profile(_PAUSE_MS), _profile(0)
    page.line((f"$ tailcause run -- python {_PROGRAM.name}", "bold"), "    # an unmodified server")
    profiles.show(page, before)
    measured = f"With that line taken out, the median was {profiles.ms(after.p50_ms)}"
    predicted = next((x.without_range_ms for x in before.typical if x.part == "sleep"), None)
    if predicted and after.p50_ms:
        is_inside = predicted[0] <= after.p50_ms <= predicted[1]
        measured += ", as predicted" if is_inside else ", which is outside the prediction"
    page.line(f"{measured}.")
    page.line()
