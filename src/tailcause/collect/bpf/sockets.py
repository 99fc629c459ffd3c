"""Turns the exchanges that the probes saw on the targets' connections into spans."""

import time
from collections import Counter

import numpy as np

from tailcause.collect.bpf import layout, open_requests
from tailcause.collect.bpf.layout import Mark, Outcome, Trait
from tailcause.collect.bpf.maps import RingBuffer
from tailcause.collect.bpf.ports import Ports
from tailcause.collect.bpf.probes import Probes
from tailcause.collect.procfs import listeners
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.instrument.ring import LONG_OPEN_NS
from tailcause.model.coverage import Topic
from tailcause.model.notes import Loss
from tailcause.model.routes import CHECKS
from tailcause.model.rows import convert, joined, lengths_ns, table
from tailcause.model.tables import MS, SECOND, SPANS, Failure, Mask, SpanSource, Table

# How long a reply whose end cannot be read must be silent, and how long where it may be a stream.
_QUIET_NS, _PATIENT_NS = 500 * MS, 30 * SECOND
_LONGEST_HEAD_BYTES = 1024
# A large body also comes in chunks, but in big ones, or all at once.
_LONGEST_TOKEN_BYTES, _SHORTEST_STREAM_NS = 1024, MS
_BUSY_RECORDS_PER_S = 4000  # a rest would fill a quarter of the ring
_MOST_KEPT = 65_536
_SURE_STREAMS = 8  # that show how a port's streams end
_PORTS = 1 << 16
_REFUSAL_NS = 1000
_KINDS = {
    Outcome.HTTP2: "HTTP/2 or gRPC",
    Outcome.UPGRADED: "WebSocket or another upgrade",
    Outcome.PIPELINED: "pipelined HTTP/1.1",
    Outcome.INTERLEAVED: "HTTP/2, gRPC or WebSocket under TLS",
}


def _are_streams(exchanges: Table) -> Mask:
    chunks = exchanges["chunks"].astype(np.int64)
    trickles = (
        (chunks > 1)
        & (exchanges["reply_bytes"] < chunks * _LONGEST_TOKEN_BYTES)
        & (exchanges["end_ns"] - exchanges["first_chunk_at_ns"] >= _SHORTEST_STREAM_NS)
    )
    return np.asarray(trickles | _have(exchanges, Trait.IS_EVENT_STREAM) & (chunks > 0))


def _have(exchanges: Table, trait: Trait) -> Mask:
    return np.asarray(exchanges["traits"] & trait > 0)


def _keys(exchanges: Table) -> Table:
    return np.asarray(exchanges["connection"] * 31 + exchanges["start_ns"])


class Sockets:
    """A reply under TLS is reported after each write, and its last report stands."""

    period_ns = 250 * MS

    def __init__(self, sink: Sink, targets: Targets, probes: Probes) -> None:
        self._sink, self._targets, self._probes = sink, targets, probes
        self._ring = RingBuffer(probes.loaded.object.map("exchange_ring"), layout.EXCHANGE)
        self._ports = Ports(probes.loaded.object.map("listeners"), targets)
        self._open = probes.loaded.object.map("open_requests")
        self._waiting = np.zeros(0, layout.EXCHANGE)
        self._presumed = np.zeros(0, layout.EXCHANGE)  # ended by their silence alone
        self._streams, self._has_replied, self._multiplexes = np.zeros((3, _PORTS), bool)
        self._names = np.full(2 * _PORTS, -1, np.int32)  # and then those of their checks
        self._pids = np.zeros(_PORTS, np.uint32)  # that last served each port
        self._closing_chunks: Counter[int] = Counter()  # of streams under TLS, by port
        self._ends_unseen: set[int] = set()  # ports on which such a stream ended without one
        self._unsplit: dict[str, set[int]] = {}
        self._polled_ns = time.monotonic_ns()
        self.is_busy = self.has_listeners = False

    @property
    def is_filling(self) -> bool:
        return self._ring.is_filling

    def poll(self, now_ns: int) -> None:
        for port, pid, count in self._ports.refusals(now_ns):
            if self._pids[port]:  # it has served requests
                self._add_refused(now_ns, port, pid, min(count, _MOST_KEPT))
        self.has_listeners |= bool(self._ports)
        if self.has_listeners:
            self._read(now_ns)

    def _add_refused(self, now_ns: int, port: int, pid: int, count: int) -> None:
        """Only their number is known, so they are spread over the time since the last poll."""
        end_ns = np.linspace(self._polled_ns, now_ns, count + 1, dtype=np.int64)[1:]
        name = self._sink.number("span", f"port {port} (refused)")
        columns = {"source": SpanSource.SOCKET, "failed": 1, "failure": Failure.REFUSED}
        edges = {"start_ns": end_ns - _REFUSAL_NS, "end_ns": end_ns}
        spans = table(SPANS, count, name=name, pid=pid, size=np.nan, **edges, **columns)
        self._sink.add("spans", spans)

    def _read(self, now_ns: int, *, is_last: bool = False) -> None:
        # In this order, a request that ends in between is in both, and not in neither.
        unanswered, records = open_requests.read(self._open), self._ring.drain()
        has_reply = records["reply_bytes"] > 0
        self._pids[records["port"][has_reply]] = records["pid"][has_reply]
        elapsed_ns, self._polled_ns = max(now_ns - self._polled_ns, self.period_ns), now_ns
        self.is_busy = len(records) * SECOND > _BUSY_RECORDS_PER_S * elapsed_ns
        now_ns -= self._probes.clock_offset_ns
        if len(unanswered):
            unanswered = unanswered[~np.isin(_keys(unanswered), _keys(records))]
        if is_last:
            left = open_requests.given_up(unanswered)
            left["outcome"], left["marks"] = Outcome.BROKEN_OFF, Mark.HAS_CLIENT_LEFT
            records = joined([records, left])
            unanswered = unanswered[~np.isin(_keys(unanswered), _keys(left))]
        if len(self._waiting) or len(self._presumed) or records["outcome"].any():
            records = self._settle(records, now_ns, is_last)
        if len(records):
            self._probes.add("spans", self._spans(self._as_they_ended(records)))
        if len(unanswered):
            stalled = open_requests.stalled(self._of_servers(unanswered), now_ns, is_last)
            stalled["end_ns"] = now_ns
            self._probes.add("open_spans", convert(self._spans(stalled), SPANS, failed=0))

    def _of_servers(self, requests: Table) -> Table:
        """What nobody has read is a request only on a port that has served some."""
        pids = np.where(requests["pid"], requests["pid"], self._pids[requests["port"]])
        is_doubtful = _have(requests, Trait.IS_UNREAD) | _have(requests, Trait.IS_JOINED_LATE)
        is_left_out = (pids == 0) | is_doubtful & self._multiplexes[requests["port"]]
        return convert(requests, layout.EXCHANGE, pid=pids).compress(~is_left_out)

    def _as_they_ended(self, ended: Table) -> Table:
        """One that was broken off lasted until its client left."""
        is_broken = (ended["outcome"] == Outcome.BROKEN_OFF) | self._lack_closing_chunks(ended)
        if not is_broken.any():
            return ended
        broken = ended.compress(is_broken)
        broken["traits"] |= Trait.HAS_FAILED.value
        broken["end_ns"] = np.maximum(broken["end_ns"], broken["closed_ns"])
        # One may cross the server's closing of an idle connection, and is then sent again.
        has_crossed = _have(broken, Trait.IS_UNREAD) & (lengths_ns(broken) < LONG_OPEN_NS)
        return joined([ended.compress(~is_broken), self._of_servers(broken[~has_crossed])])

    def _lack_closing_chunks(self, ended: Table) -> Mask:
        """Streams under TLS that their clients left, where a whole one is known by its end."""
        if not (is_stream := _have(ended, Trait.IS_ENCRYPTED)).any():
            return is_stream
        is_stream &= _are_streams(ended)
        ports, has_end = ended["port"], _have(ended, Trait.HAS_LAST_CHUNK)
        self._closing_chunks.update(ports[is_stream & has_end].tolist())
        lacks_end = is_stream & ~has_end & ~_have(ended, Trait.HAS_SAID_DONE)
        self._ends_unseen.update(ports[lacks_end & (ended["closed_ns"] == 0)].tolist())
        sure = {port for port, count in self._closing_chunks.items() if count >= _SURE_STREAMS}
        return lacks_end & np.isin(ports, list(sure - self._ends_unseen))

    def _settle(self, records: Table, now_ns: int, is_last: bool) -> Table:
        """Returns the exchanges that are over, and keeps those that may not be."""
        records = self._without_presumed(self._without_unsplit(joined([self._waiting, records])))
        ended = records.compress(records["outcome"] == Outcome.ENDED)
        backwards = _keys(records)[::-1]
        latest = records[len(records) - 1 - np.unique(backwards, return_index=True)[1]]
        waiting = latest[latest["outcome"] <= Outcome.BROKEN_OFF]
        waiting = waiting[~np.isin(_keys(waiting), _keys(ended))]
        self._has_replied[ended["port"]] = True
        for seen in (ended, waiting):
            self._streams[seen["port"][_are_streams(seen)]] = True

        silent_ns = now_ns - np.maximum(waiting["end_ns"], waiting["closed_ns"])
        is_open = waiting["outcome"] == Outcome.MAYBE_ENDED
        may_go_on = self._streams[waiting["port"]] & ~_have(waiting, Trait.HAS_LAST_CHUNK)
        is_bare = (waiting["chunks"] == 0) & (waiting["reply_bytes"] < _LONGEST_HEAD_BYTES)
        if is_last:
            is_over = ~(may_go_on & is_open) | ~is_bare & (silent_ns >= _QUIET_NS)
        else:
            may_go_on |= is_bare & ~self._has_replied[waiting["port"]]
            is_over = silent_ns >= np.where(may_go_on & is_open, _PATIENT_NS, _QUIET_NS)
            is_over[:-_MOST_KEPT] = True
        self._waiting = waiting[~is_over]
        self._presumed = joined([self._presumed, waiting[is_over]])[-_MOST_KEPT:]
        return joined([ended, waiting[is_over]])

    def _without_unsplit(self, records: Table) -> Table:
        unsplit = records.compress(records["outcome"] > Outcome.BROKEN_OFF)
        if len(unsplit):
            for outcome, port in set(unsplit[["outcome", "port"]].tolist()):
                self._unsplit.setdefault(_KINDS[outcome], set()).add(port)
            self._multiplexes[unsplit["port"][unsplit["outcome"] == Outcome.INTERLEAVED]] = True
            kinds = [
                f"{kind} on {listeners.named(at)}" for kind, at in sorted(self._unsplit.items())
            ]
            self._sink.unobserved(
                Topic.MULTIPLEXED.value,
                f"{', and '.join(kinds)} cannot be split into requests, so those connections are "
                "left out; send the server's traces with --otlp-http, or add a client's log: "
                "`tailcause diagnose REC LOG`",
            )
        if not self._unsplit:
            return records
        # The requests before an upgrade were sound. Without its handshake, a connection under TLS
        # may never give itself away.
        suspects = unsplit["connection"][unsplit["outcome"] != Outcome.UPGRADED]
        is_doubtful = _have(records, Trait.IS_JOINED_LATE) & self._multiplexes[records["port"]]
        return records.compress(~(np.isin(records["connection"], suspects) | is_doubtful))

    def _without_presumed(self, records: Table) -> Table:
        """A span cannot be taken back. If its reply went on after all, that is a loss."""
        if not len(self._presumed) or not len(records):
            return records
        keys, presumed_keys = _keys(records), _keys(self._presumed)
        is_repeat = np.isin(keys, presumed_keys)
        if not is_repeat.any():
            return records
        has_gone_on = is_repeat & (records["outcome"] == Outcome.MAYBE_ENDED)
        is_cut = np.isin(presumed_keys, keys[has_gone_on]) & (self._presumed["outcome"] > 0)
        if len(cut := self._presumed[is_cut]):
            from_ns = int(cut["start_ns"].min()) + self._probes.clock_offset_ns
            self._sink.note(Loss(from_ns, self._polled_ns, "ends of replies", len(cut)))
            self._streams[cut["port"]] = True
            self._presumed["outcome"][is_cut] = Outcome.ENDED  # counted once
        self._presumed = self._presumed[~np.isin(presumed_keys, keys[is_repeat & ~has_gone_on])]
        return records.compress(~is_repeat)

    def _spans(self, ended: Table) -> Table:
        ports, start_ns, is_stream = ended["port"], ended["start_ns"], _are_streams(ended)
        keys = ports + _PORTS * (ended["marks"] & Mark.IS_CHECK.value > 0)
        for key in set(keys[self._names[keys] < 0].tolist()):
            name = f"port {key}" if key < _PORTS else f"port {key - _PORTS} {CHECKS}"
            self._names[key] = self._sink.number("span", name)
        has_failed = _have(ended, Trait.HAS_FAILED)
        has_left = has_failed & (ended["marks"] & Mark.HAS_CLIENT_LEFT.value > 0)
        gap_ns = ended["gap_ns"] * is_stream
        queue_ns = np.where(_have(ended, Trait.IS_UNREAD), lengths_ns(ended), ended["queue_ns"])
        return convert(
            ended,
            SPANS,
            name=self._names[keys],
            source=SpanSource.SOCKET,
            size=ended["request_bytes"],
            queue_ns=np.minimum(queue_ns, lengths_ns(ended)),
            first_byte_ns=np.maximum(ended["first_byte_at_ns"] - start_ns, 0),
            first_token_ns=(ended["first_chunk_at_ns"] - start_ns) * is_stream,
            tokens=ended["chunks"] * is_stream,
            failed=has_failed,
            failure=has_left * Failure.ABANDONED,
            gap_ns=gap_ns,
            gap_after_ns=(ended["gap_at_ns"] - ended["first_chunk_at_ns"]) * (gap_ns > 0),
        )

    def close(self) -> None:
        self._read(time.monotonic_ns(), is_last=True)
        del self._ring
