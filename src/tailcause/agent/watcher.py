"""The always-on loop: collect, keep, diagnose, publish."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import numpy as np

from tailcause._outlet import Outlet
from tailcause.agent import footprint, overview
from tailcause.agent.death import with_death
from tailcause.agent.live import Live
from tailcause.agent.pages import Pages
from tailcause.agent.recorder import Say, allow_many_files, handling
from tailcause.agent.retention import Retention
from tailcause.analysis.queries import endings
from tailcause.collect import procfs
from tailcause.collect.collector import Collector, Sleep, host_name
from tailcause.collect.options import Options
from tailcause.collect.procfs.targets import Targets
from tailcause.model.notes import Exit, Label, Loss, Unobserved
from tailcause.model.objective import Objective
from tailcause.model.rows import float_lengths_ns
from tailcause.model.tables import HIDDEN_ID, MS, SECOND, Use
from tailcause.model.telemetry import Telemetry
from tailcause.model.updates import Status, Update
from tailcause.model.verdicts import Ending
from tailcause.report import metrics, webhooks
from tailcause.report.otlp_logs import as_otlp
from tailcause.report.phrases import how_it_ended
from tailcause.store.rolling import Rolling

_T = TypeVar("_T")
_TICK_NS, _STORE_NS = 250 * MS, 2 * SECOND
_SWEEP_NS, _STALLED_NS = 20 * SECOND, 10 * SECOND
_SWEEP_NOTES, _MOST_SPANS_PER_S = 5000, 80_000
_STATUS_NS, _SERVING_NS = 5 * SECOND, 2 * SECOND
_LARGE_BYTES = 1 << 20  # such a chunk is not kept waiting for others
_SERVER_TOPICS, _SERVER_DUE_NS = ("OTLP", "scrape"), 10 * SECOND
_MAX_PENDING = 200  # for each output
_LAST_WORDS_S = 3  # for all of them


@dataclass(frozen=True)
class Settings:
    listen: str | None = None
    webhook: str | None = None
    otlp_logs: str | None = None
    folder: Path | None = None
    cap_bytes: int = 10**9
    slo_ms: float = 0
    min_loss_ms: float | None = None
    sources: Options = field(default_factory=Options)
    show_status: Callable[[list[Status]], None] | None = None
    shows_metric_names: bool = True
    objective: Objective | None = None
    webhook_format: str = "json"
    webhook_headers: dict[str, str] = field(default_factory=dict)


class Watcher:
    """With `targets` None, it follows whatever uses a GPU. It also follows each server whose
    traces or metrics it reads."""

    def __init__(
        self,
        targets: Targets | None,
        settings: Settings,
        show: Callable[[Update], object],
        say: Say,
        cleanup: ExitStack,
    ) -> None:
        self._finds_targets, self._cleanup, self._leave_s = targets is None, cleanup, 0.0
        self._live = Live(
            settings.slo_ms,
            self._failed,
            settings.min_loss_ms,
            time.thread_time_ns,
            measures_load=bool(settings.listen),
        )
        self._metrics = metrics.Metrics(shows_names=settings.shows_metric_names)
        self._pages = settings.objective and Pages(settings.objective, self._metrics)
        self.has_crashed = False
        self._given_pids, self._exits = set(targets.pids if targets else ()), dict[int, Exit]()
        self.say = self._outlet("messages", say).put
        self._shown = self._outlet("output lines", show)
        self._outlets = [self._shown]
        self._is_for_show = not (settings.listen or settings.folder)
        self._ticked_ns = time.monotonic_ns()
        self._next_sweep_ns = self._next_store_ns = self._new_notes = 0
        self._statuses = settings.show_status and self._outlet("screens", settings.show_status, 1)
        self._next_status_ns = 0
        self._unstored: list[Telemetry] = []
        self._retention = Retention(keeps_all=settings.sources.keeps_all_detail)
        self._span_names: dict[int, str] = {}
        self._said: set[str] = set()
        self._unheard: dict[str, tuple[int, str]] = {}  # when to say so, and what
        if settings.listen:
            cleanup.callback(metrics.serve(self._metrics, settings.listen, self._is_healthy).close)
        self._webhook, self._posted, self._repeat_ns = None, dict[str, Update](), 0
        self._repeats = settings.webhook_format == "alertmanager"
        if url := settings.webhook:
            if self._repeats and not (parts := urlsplit(url)).path.strip("/"):
                url = parts._replace(path=webhooks.ALERTS_PATH).geturl()
            encode = webhooks.FORMATS[settings.webhook_format]
            self._webhook = self._poster("webhook posts", url, encode, settings.webhook_headers)
        if settings.otlp_logs:
            self._outlets.append(self._poster("OTLP logs", settings.otlp_logs, as_otlp, {}))
        self._rolling = None
        if settings.folder:
            dropped = self._metrics.dropped.labels("seconds of recording")
            self._rolling = Rolling(
                settings.folder,
                settings.cap_bytes,
                lambda: self._live.memory.notes,
                dropped.inc,
            )
        self._collector = Collector(
            targets or Targets(),
            replace(
                settings.sources,
                resting_period_ns=SECOND,
                has_many_jobs=True,
                most_spans_per_s=_MOST_SPANS_PER_S,
            ),
        )
        cleanup.callback(self._finish)

    def _outlet(
        self, what: str, deliver: Callable[[_T], object], room: int = _MAX_PENDING
    ) -> Outlet[_T]:
        outlet = Outlet(what, deliver, self._metrics.dropped.labels(what).inc, room)
        self._cleanup.callback(lambda: outlet.close(max(self._leave_s - time.monotonic(), 0.1)))
        return outlet

    def _poster(
        self, what: str, url: str, encode: Callable[[Update], str], headers: dict[str, str]
    ) -> Outlet[Update]:
        from tailcause.report.poster import poster  # its library is slow to load

        outlet = self._outlet(what, poster(url, encode, what, self.say, headers))
        self._cleanup.callback(self._say_if_unsent, outlet, what)
        return outlet

    def _say_if_unsent(self, outlet: Outlet[Update], what: str) -> None:
        if not outlet.close(max(self._leave_s - time.monotonic(), 0.1)):
            self.say(f"The last {what} were not sent, because the receiver timed out.")

    @property
    def is_done(self) -> bool:
        """Also when the only output has lost its reader, as with `| head`."""
        is_unread = isinstance(self._shown.error, BrokenPipeError)
        if is_unread and self._is_for_show and len(self._outlets) == 1 and not self._webhook:
            return True
        return not self._finds_targets and self._collector.targets.are_gone

    def _is_healthy(self) -> bool:
        return time.monotonic_ns() - self._ticked_ns < _STALLED_NS

    def poll(self, sleep: Sleep, is_stopped: Callable[[], object]) -> None:
        due_ns, now_ns = self._collector.poll(), time.monotonic_ns()
        if self._collector.is_fresh and now_ns - self._ticked_ns > _TICK_NS // 2:
            self._tick(now_ns)
        if self._live.is_unsettled or self._live.is_troubled or self._statuses:
            due_ns = min(due_ns, now_ns + (2 * _TICK_NS if self._live.is_unsettled else SECOND))
            self._collector.wake_by(due_ns)
        elif self._live.is_serving:  # a failure is not slow, so no glance notices it
            self._collector.wake_by(due_ns := min(due_ns, self._ticked_ns + _SERVING_NS))
        self._collector.rest(due_ns, sleep, is_stopped)

    def _tick(self, now_ns: int) -> None:
        self._ticked_ns = now_ns
        self._take(now_ns, self._collector.take())
        self._diagnose(now_ns, is_last=False)
        if now_ns >= self._next_sweep_ns or self._new_notes > _SWEEP_NOTES:
            self._next_sweep_ns, self._new_notes = now_ns + _SWEEP_NS, 0
            self._live.memory.forget_the_dead(
                now_ns, lambda tid: tid < HIDDEN_ID and procfs.is_alive(tid)
            )
            sink = self._collector.sink
            self._live.memory.forget_the_unused(sink.series_in_use, sink.site_labels.in_use)
            self._metrics.forget_idle_jobs()
            footprint.give_back()
        if self._statuses and now_ns >= self._next_status_ns:
            self._next_status_ns = now_ns + SECOND - _TICK_NS // 2
            recent = self._live.memory.read(start_ns=now_ns - _STATUS_NS)
            try:
                self._statuses.put(overview.of(recent, list(self._live.jobs)))
            except Exception as error:
                self._failed(error)

    def _take(self, now_ns: int, chunk: Telemetry) -> None:
        self._read_notes(now_ns, chunk)
        self._new_notes += len(chunk.notes)
        for topic, (due_ns, text) in list(self._unheard.items()):
            if text and now_ns >= due_ns:
                del self._unheard[topic]
                self.say(f"Not observed: {topic}: {text}.")
        for job, number, spans in self._live.add(now_ns, chunk):
            name, failed = self._span_names[number], int(np.count_nonzero(spans["failed"]))
            self._metrics.observe(job, name, float_lengths_ns(spans), failed)
            if self._pages:
                self._pages.add(now_ns, job, name, spans)
        if self._finds_targets:
            users = np.unique(chunk["usage"]["pid"][chunk["usage"]["kind"] == Use.GPU_MEMORY])
            for pid in filter(procfs.is_alive, set(users.tolist()) - self._collector.targets.pids):
                self._collector.targets.add(pid)
        self._unstored.append(chunk)
        if now_ns >= self._next_store_ns or chunk.size_bytes > _LARGE_BYTES:
            self._next_store_ns = now_ns + _STORE_NS - _TICK_NS
            self._store()

    def _read_notes(self, now_ns: int, chunk: Telemetry) -> None:
        for note in chunk.notes:
            if isinstance(note, Loss):
                self._metrics.dropped.labels(note.what).inc(note.count)
            elif isinstance(note, Unobserved) and note.topic in _SERVER_TOPICS:
                # A server gets a while to be heard from, and may fall silent again.
                due_ns, text = self._unheard.get(note.topic, (0, ""))
                self._unheard[note.topic] = due_ns if text else now_ns + _SERVER_DUE_NS, note.text
            elif isinstance(note, Unobserved) and note.text:
                self._say_once(note.topic, f"Not observed: {note.topic}: {note.text}.")
            elif isinstance(note, Exit) and note.pid in self._given_pids:
                self._exits[note.pid] = note
            elif isinstance(note, Label) and note.kind == "span":
                self._span_names[note.id] = note.text
            elif isinstance(note, Label) and note.kind == "gpu":
                self._metrics.gpus.append(note.text)

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(text)

    def _store(self, *, is_last: bool = False) -> None:
        chunks, self._unstored = self._unstored, []
        if self._rolling is None or not (chunks or is_last):
            return
        self._rolling.append(self._retention.add(Telemetry.join(chunks), is_last=is_last))
        if self._rolling.error:
            self._say_once("disk", f"Recording failed ({self._rolling.error}); still watching.")

    def _failed(self, error: Exception) -> None:
        """Spans are the tenants' own, and must not end the agent."""
        self._metrics.dropped.labels("diagnoses").inc()
        self._say_once("diagnosis", f"A diagnosis failed ({error!r}); still watching.")

    def _diagnose(self, now_ns: int, *, is_last: bool) -> None:
        updates = list(self._live.updates(now_ns, is_last=is_last))
        for update in updates:
            self._metrics.publish(update)
        for ending in filter(endings.is_crash, self._endings() if is_last else ()):
            self.has_crashed = True
            updates = list(with_death(updates, ending, host_name()))
        for update in updates:
            if self._pages:
                self._pages.hear(update.job, update.incident, now_ns, is_open=False)
            # Once its target is dead, the agent cannot wait for a budget to burn.
            self._publish(update, now_ns, is_posted=not self._pages or update.is_down)
        for name, job in self._live.jobs.items():
            self._metrics.set_utilisation(name, job.utilisation)
            for incident in job.episodes.open_incidents:
                self._metrics.interference.note(name, incident)
                if self._pages:
                    self._pages.hear(name, incident, now_ns, is_open=True)
        if self._pages:
            for update in self._pages.updates(now_ns, self._live.unix(now_ns), host_name()):
                self._publish(update, now_ns, is_posted=True)
        if self._repeats and self._webhook and now_ns >= self._repeat_ns:
            self._repeat_ns = now_ns + webhooks.REPEAT_S * SECOND
            for update in self._posted.values():
                self._webhook.put(update)

    def _publish(self, update: Update, now_ns: int, *, is_posted: bool) -> None:
        if self._rolling:
            self._rolling.keep()
            self._retention.keep_until(now_ns)
        for outlet in self._outlets:
            outlet.put(update)
        if self._webhook and is_posted:
            self._posted[update.incident.id] = update
            if update.state == "closed":
                del self._posted[update.incident.id]
            self._webhook.put(update)

    def _endings(self) -> Iterator[Ending]:
        """Of the processes that it was given."""
        for one in self._exits.values():
            if task := self._live.memory.task(one.pid):
                yield Ending(task, one, None, self._live.unix(one.t_ns), is_main=True)

    def _finish(self) -> None:
        self._take(time.monotonic_ns(), self._collector.close())
        self._diagnose(time.monotonic_ns(), is_last=True)
        self._store(is_last=True)
        for ending in self._endings():
            self.say(f"The target {how_it_ended(ending)}.")
        if self._rolling:
            self._rolling.close()
        self._leave_s = time.monotonic() + _LAST_WORDS_S


def watch(
    targets: Targets | None, settings: Settings, show: Callable[[Update], object], say: Say
) -> bool:
    """Returns whether a process that it was given has crashed."""
    allow_many_files()
    received: list[int] = []
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    with handling(stopping, received.append) as sleep, ExitStack() as cleanup:
        watcher = Watcher(targets, settings, show, say, cleanup)
        what = "the targets" if targets else "every process that uses a GPU"
        if settings.sources.scrape or settings.sources.otlp_http or settings.sources.otlp_grpc:
            what += ", and each server that sends traces or metrics"
        watcher.say(f"Watching {what}; Ctrl-C stops.")
        while not received and not watcher.is_done:
            watcher.poll(sleep, lambda: received)
    return watcher.has_crashed
