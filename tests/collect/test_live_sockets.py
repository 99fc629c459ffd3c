"""Requests on the sockets of a server whose every write is known."""

import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import pytest
from socket_rig import ask, connect, make_certificate, recording, start_server, tls_context
from socket_server import BIG_BYTES, CHUNKS, LAST, PAUSE_S, REPLIES, SMALL, TOKEN
from support import NO_CAPABILITIES, cli, wait_for

from tailcause.collect import procfs
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.programs import Program
from tailcause.lab.rig import open_rig
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.model.coverage import Topic
from tailcause.model.rows import lengths_ns
from tailcause.model.tables import MS, SECOND, SpanSource
from tailcause.store import reader

pytestmark = pytest.mark.live

PAUSE_NS = int(PAUSE_S * SECOND)
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HTTP2_HEADERS = b"\0\0\3\1\5\0\0\0\7\x82\x86\x84"
WEBSOCKET_FRAME = b"\x81\x82maskhi"


@pytest.fixture(scope="module")
def recorder(ebpf):
    with recording() as running:
        yield running


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def shared(recorder):
    with open_rig(life_s=300) as rig:
        server, port = start_server(rig)
        recorder.watch(server.pid)
        yield server, port


@pytest.fixture
def served(shared, recorder):
    recorder.poll()
    recorder.rows = recorder.rows[:0]
    return shared


def raw(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def converse(connection, *messages):
    for message in messages:
        connection.sendall(message)
        assert connection.recv(4096)


def pauses_ns(path):
    return sum(step for step in REPLIES[path] if isinstance(step, float)) * SECOND


@pytest.mark.parametrize(
    ("path", "tokens"),
    [
        *[(path, 0) for path in ("/slow", "/late-body", "/by-line", "/empty", "/head", "/interim")],
        *[(path, 0) for path in ("/big", "/big-chunks", "/one-chunk", "/file")],
        *[(path, CHUNKS) for path in ("/events", "/chunks", "/gathered", "/until-close")],
    ],
)
def test_a_reply_ends_with_its_last_byte(recorder, served, path, tokens):
    server, port = served
    with closing(connect(port)) as client:
        timings = [ask(client, path, "HEAD" if path == "/head" else "GET") for _ in range(2)]
        spans = recorder.spans(port, 2)  # while the connection is open and idle
    assert len(spans) == 2
    written = [step if isinstance(step, tuple) else [step] for step in REPLIES[path]]
    size = sum(len(part) for step in written for part in step if isinstance(part, bytes))
    for span, timing in zip(spans, timings, strict=True):
        assert timing.sent_ns < span["start_ns"] < timing.first_token_ns
        assert 0 < span["queue_ns"] < span["first_byte_ns"] <= lengths_ns(span)
        assert lengths_ns(span) > pauses_ns(path)
        assert span["reply_bytes"] == size + BIG_BYTES * (path == "/file")
        assert (span["pid"], span["source"]) == (server.pid, SpanSource.SOCKET)
        assert span["tokens"] == tokens
        if tokens:
            assert span["first_token_ns"] >= span["first_byte_ns"] + PAUSE_NS
            assert span["first_token_ns"] <= lengths_ns(span) - (tokens - 1) * PAUSE_NS
        else:
            assert span["first_token_ns"] == 0
    assert spans["end_ns"][0] <= spans["start_ns"][1]


def test_an_upload_that_asks_leave_is_one_request_of_its_size(recorder, served):
    head = b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 500000\r\n\r\n"
    with raw(served[1]) as connection:
        converse(connection, head)
        time.sleep(PAUSE_S)
        converse(connection, b"GET " * 125_000)
        [span] = recorder.spans(served[1], 1)
    assert span["size"] == len(head) + 500_000
    assert span["first_byte_ns"] > PAUSE_NS


def test_time_unaccepted_or_unread_is_queueing_and_an_idle_connection_is_not(recorder, served):
    server, port = served
    with raw(port) as old:
        converse(old, GET)
        server.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        with raw(port) as new:
            time.sleep(PAUSE_S)
            sent_ns = time.monotonic_ns()
            for connection in (old, new):
                connection.sendall(GET[:10])
            time.sleep(0.1)
            for connection in (old, new):
                connection.sendall(GET[10:])
            server.signal(signal.SIGCONT)
            spans = recorder.spans(port, 3)[1:]
            threads = set(procfs.threads(server.pid)) - {server.pid}
    assert (spans["start_ns"] > sent_ns).all()
    assert (spans["queue_ns"] > 100 * MS).all()
    assert len(threads.intersection(spans["tid"].tolist())) == 2


def get(path):
    return GET.replace(b"/", path.encode(), 1)


def leave(connection, path, after_s=0.0, until=b"", *, resets=False):
    """Asks, and hangs up once it has read that text and waited that long."""
    with connection:
        connection.sendall(get(path))
        read = b""
        while until not in read:
            read += connection.recv(4096)
        time.sleep(after_s)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_request_that_is_given_up_or_broken_off_has_failed(rig, recorder, certificate, is_secure):
    server, port = start_server(rig, *[certificate] * is_secure)
    recorder.watch(server.pid)
    wrap = tls_context().wrap_socket if is_secure else lambda plain: plain
    cases = [("/mute", b""), ("/late", b""), ("/stuck-stream", TOKEN * CHUNKS), ("/crash", b"")]
    if not is_secure:
        cases += [("/mute-stream", b"OK"), ("/late-until-close", b""), ("/half", b"OK")]
    with ThreadPoolExecutor(16) as pool:
        # These show how a whole stream ends under TLS.
        list(pool.map(lambda _: leave(wrap(raw(port)), "/events", until=TOKEN + LAST), range(8)))
        recorder.spans(port, 8)
        for (path, until), resets in product(cases, (False, True)):
            pool.submit(leave, wrap(raw(port)), path, 0.25, until, resets=resets)
    spans = recorder.spans(port, 8 + 2 * len(cases))
    assert spans["failed"].tolist() == [0] * 8 + [1] * 2 * len(cases)
    assert (lengths_ns(spans)[8:] > 240 * MS).sum() >= 2 * len(cases) - 4
    assert set(spans["pid"]) == {server.pid}


def test_a_client_that_has_all_it_asked_for_is_no_failure(ebpf, rig):
    server, port = start_server(rig)
    with recording(server.pid) as recorder:
        for resets in (False, True) * 100:
            leave(raw(port), "/", until=b"answered", resets=resets)
        leave(raw(port), "/done", until=b"[DONE]")
        raw(port).close()
        for path in ("/late", "/late-until-close"):
            with raw(port) as connection:  # as `nc` does
                connection.sendall(get(path))
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(4096):
                    pass
        recorder.spans(port, 203)
        rig.cleanup.enter_context(raw(port)).sendall(get("/never"))  # in flight at the end
    assert recorder.rows["failed"].tolist() == [0] * 203


def test_requests_that_a_stuck_or_killed_server_never_answers_have_failed(rig, recorder):
    server, port = start_server(rig)
    recorder.watch(server.pid)
    with raw(port) as taken:
        converse(taken, GET, GET, get("/mute-stream"))
        server.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        with raw(port) as waiting:
            waiting.sendall(GET)
            leave(raw(port), "/", 0.25)
            wait_for(lambda: recorder.poll() or len(recorder.open_spans) == 3)
            server.signal(signal.SIGKILL)
            spans = recorder.spans(port, 5)
    assert spans["failed"].tolist() == [0, 0, 1, 1, 1]
    assert (spans["queue_ns"] == lengths_ns(spans)).tolist() == [False] * 3 + [True] * 2
    assert set(spans["pid"]) == {server.pid}


def test_what_a_server_asks_of_another_is_no_request(rig, recorder, served):
    _, other_port = start_server(rig)
    with closing(connect(served[1])) as client:
        ask(client, "/", Relay=other_port)
    [span] = recorder.spans(served[1], 1)
    assert len(recorder.rows) == 1
    assert span["reply_bytes"] == len(SMALL)


def test_a_binary_protocol_is_neither_timed_nor_remarked_on(rig, recorder):
    server, port = start_server(rig)
    recorder.watch(server.pid)
    store, gloo, zmq = b"\0\xce\xf7\x85\x3c", (48).to_bytes(8, "little") * 6, b"\xff" + bytes(8)
    with raw(port) as connection:
        converse(connection, *[store, gloo, zmq] * 4, GET)
    assert str(port) not in recorder.blind_spot(Topic.MULTIPLEXED)
    assert not len(recorder.of(port))


@pytest.mark.parametrize(
    ("messages", "kind"),
    [
        ([HTTP2_PREFACE, GET], "HTTP/2"),
        ([b"from before", HTTP2_HEADERS, GET], "HTTP/2"),
        ([GET.replace(b"/", b"/upgrade", 1), WEBSOCKET_FRAME, GET], "WebSocket"),
        ([b"from before", WEBSOCKET_FRAME, GET], "WebSocket"),
        ([GET * 3], "pipelined"),
    ],
)
def test_a_multiplexed_connection_is_named_and_not_timed(ebpf, rig, messages, kind):
    server, port = start_server(rig)
    with recording(server.pid) as recorder, raw(port) as connection:
        converse(connection, *messages)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(4096):
            pass
        text = recorder.blind_spot(Topic.MULTIPLEXED)
    assert text.startswith(kind)
    assert f"port {port} " in text
    assert not len(recorder.rows)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_under_tls_turns_are_requests(rig, recorder, certificate, version):
    server, port = start_server(rig, certificate)
    recorder.watch(server.pid)
    paths = ["/slow", "/big", "/late-body", "/events"]
    with closing(connect(port, tls_context(version))) as client:
        client.connect()
        time.sleep(0.3)  # so that the handshake is no part of the first
        timings = [ask(client, path, "POST", b"x" * 40_000) for path in paths]
        spans = recorder.spans(port, len(paths))
    assert spans["tokens"].tolist() == [0, 0, 0, CHUNKS]
    assert spans["first_token_ns"][-1] >= spans["first_byte_ns"][-1] + PAUSE_NS
    assert (spans["start_ns"] > [timing.sent_ns for timing in timings]).all()
    assert (lengths_ns(spans) > list(map(pauses_ns, paths))).all()
    assert spans["size"] == pytest.approx(40_000, rel=0.02)
    assert len(recorder.spans(port, 0)) == len(paths)  # closing adds none


def has_unread_bytes(port):
    """On the server's side of a connection to that port."""
    rows = [line.split() for line in procfs.read("/proc/net/tcp").splitlines()[1:]]
    connected = [row for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "01"]
    return any(int(row[4].partition(":")[2], 16) for row in connected)


def test_under_tls_the_wait_for_a_handshake_is_queueing(rig, recorder, certificate):
    server, port = start_server(rig, certificate)
    recorder.watch(server.pid)
    with closing(connect(port, tls_context())) as client:
        server.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask, client, "/")
            wait_for(lambda: has_unread_bytes(port))
            time.sleep(0.2)
            server.signal(signal.SIGCONT)
        asking.result()
    assert recorder.spans(port, 1)["queue_ns"][0] > 200 * MS


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_body_that_is_read_after_its_reply_begins_no_request(
    rig, recorder, certificate, is_secure
):
    server, port = start_server(rig, *[certificate] * is_secure)
    recorder.watch(server.pid)
    with closing(connect(port, tls_context() if is_secure else None)) as client:
        ask(client, "/")
        timings = []
        for _ in range(2):
            timings.append(ask(client, "/slow", "POST", b"x" * 500, Early=1))
            time.sleep(2 * PAUSE_S)
    spans = recorder.spans(port, 3)[1:]
    assert (spans["start_ns"] > [timing.sent_ns for timing in timings]).all()


@pytest.mark.slow
def test_under_tls_a_stream_may_stall_where_replies_are_streams(rig, recorder, certificate):
    server, port = start_server(rig, certificate)
    recorder.watch(server.pid)
    with closing(connect(port, tls_context())) as client:
        ask(client, "/events")
        client.request("GET", "/stalled")
        reply = client.getresponse()
        time.sleep(0.7)
        recorder.poll()
        reply.read()
    assert recorder.spans(port, 2)["first_token_ns"][1] > SECOND


@pytest.mark.slow
def test_under_tls_a_reply_that_was_ended_too_soon_is_a_loss(rig, recorder, certificate):
    server, port = start_server(rig, certificate)
    recorder.watch(server.pid)
    with closing(connect(port, tls_context())) as client:
        ask(client, "/")
        client.request("GET", "/stalled")
        reply = client.getresponse()
        recorder.spans(port, 2)
        reply.read()
    assert len(recorder.spans(port, 0)) == 2
    assert [x.count for x in recorder.losses if x.what == "ends of replies"] == [1]


def test_connections_from_before_are_timed_up_to_the_recordings_end(ebpf, rig, certificate):
    plain, secure = start_server(rig, host="::1"), start_server(rig, certificate)
    clients = [connect(plain[1], host="::1"), connect(secure[1], tls_context())]
    for client in clients:
        rig.cleanup.callback(client.close)
        ask(client, "/")
    with recording(plain[0].pid, secure[0].pid) as recorder:
        for client in clients * 3:
            ask(client, "/slow")
        time.sleep(0.1)
    for _, port in (plain, secure):
        assert (lengths_ns(recorder.of(port)) > PAUSE_NS).tolist() == [True] * 3


def test_of_processes_that_share_a_port_only_targets_count(rig, recorder):
    first, port = start_server(rig)
    second, _ = start_server(rig, port=port)
    stranger, _ = start_server(rig, port=port)
    for server in (first, second):
        recorder.watch(server.pid)
    for _ in range(60):
        with raw(port) as connection:
            converse(connection, GET)
    assert (
        set(recorder.spans(port, 20)["pid"].tolist()) == {first.pid, second.pid} != {stranger.pid}
    )


def test_a_server_in_namespaces_of_its_own_gives_inner_thread_ids(rig, recorder):
    inside = ["unshare", "--net", "--pid", "--kill-child", "sh", "-c"]
    outer, port = start_server(rig, prefix=[*inside, 'ip link set lo up && exec "$@"', "-"])
    recorder.watch(outer.pid)
    [pid] = map(int, procfs.read(f"/proc/{outer.pid}/task/{outer.pid}/children").split())
    client = f"import socket; s = socket.create_connection(('127.0.0.1', {port})); "
    client += f"s.send({GET}); s.recv(99)"
    subprocess.run(["nsenter", "-n", "-t", str(pid), sys.executable, "-Sc", client], check=True)
    [span] = recorder.spans(port, 1)
    assert span["pid"] == pid
    assert 1 < span["tid"] < 10


def test_the_recorders_own_requests_are_left_out(ebpf, rig):
    server, port = start_server(rig)
    with recording(server.pid, counts_own_requests=False) as recorder, raw(port) as connection:
        converse(connection, GET, GET)
    assert not len(recorder.rows)


@pytest.mark.slow
def test_requests_that_find_the_ring_full_are_counted(ebpf, rig):
    server, port = start_server(rig)
    with recording(server.pid) as recorder, raw(port) as connection:
        converse(connection, *[GET] * 30_000)
        time.sleep(0.1)
    lost = sum(x.count for x in recorder.losses if x.what == Topic.SOCKETS)
    assert lost
    assert lost + len(recorder.rows) == 30_000


def test_a_kernel_that_refuses_the_probes_says_so_only_for_a_listener(ebpf, rig, monkeypatch):
    attach = Program.attach

    def refuse_one(program):
        if program.name == "on_segment":
            raise BpfError("refused")
        return attach(program)

    monkeypatch.setattr(Program, "attach", refuse_one)
    server, port = start_server(rig)
    with recording(rig.start(["sleep", "60"]).pid) as recorder:
        assert recorder.collector.probes
        assert not recorder.blind_spot(Topic.SOCKETS)
        recorder.watch(server.pid)
        wait_for(lambda: f"port {port}, but refused;" in recorder.blind_spot(Topic.SOCKETS))


@pytest.mark.slow
def test_without_privileges_a_listener_gets_a_next_step(rig, tmp_path):
    server, port = start_server(rig, prefix=NO_CAPABILITIES)
    options = ["--pid", server.pid, "--duration", "0.3", "-o", tmp_path / "rec"]
    assert cli("record", *options, prefix=NO_CAPABILITIES).returncode == 0
    text = reader.read(tmp_path / "rec").unobserved[Topic.SOCKETS]
    assert f"port {port}," in text
    assert "as root" in text


@pytest.mark.slow
def test_a_recording_holds_the_requests_and_none_of_their_text(ebpf, rig):
    server, port = start_server(rig)
    recorder = start_recorder(rig, server.pid, rig.scratch / "rec")
    with closing(connect(port)) as client:
        for _ in range(20):
            ask(client, "/", "POST", b"a secret", Cookie="secret")
    time.sleep(0.1)
    stop_recorder(recorder)
    seen = reader.read(rig.scratch / "rec")
    assert [seen.label("span", name) for name in seen["spans"]["name"]] == [f"port {port}"] * 20
    assert "secret" not in repr(seen.notes)
