"""A recorder and a client in the test's own process, so that both read one clock."""

import http.client
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

import numpy as np
import socket_server
from support import free_port, wait_for

from tailcause.collect.bpf import layout
from tailcause.collect.collector import Collector
from tailcause.collect.procfs.targets import Targets
from tailcause.model.notes import Loss
from tailcause.model.tables import SPANS


class Timing(NamedTuple):
    sent_ns: int
    first_token_ns: int
    done_ns: int
    body: bytes


class Recorder:
    def __init__(self, pids=(), *, counts_own_requests=True):
        # The probes leave out the recorder's own requests, so they are told that it is another.
        settings = layout.settings
        disguised = (lambda *ids: settings(*ids[:2], 1 << 29)) if counts_own_requests else settings
        with mock.patch.object(layout, "settings", disguised):
            self.collector = Collector(Targets(pids))
        self.rows, self.losses = np.zeros(0, SPANS), []
        self.poll()

    def watch(self, pid):
        self.collector.targets.add(pid)
        self.poll()

    def poll(self):
        self.collector.poll(everything=True)
        self._keep(self.collector.take())

    def close(self):
        self._keep(self.collector.close())

    def _keep(self, telemetry):
        self.rows = np.concatenate([self.rows, telemetry["spans"]])
        self.open_spans = telemetry["open_spans"]
        self.losses += telemetry.all(Loss)

    def of(self, port):
        rows = self.rows[self.rows["name"] == self.collector.sink.number("span", f"port {port}")]
        return np.sort(rows, order="start_ns")

    def spans(self, port, count):
        """Waits for that many, and gives all that there are."""
        wait_for(lambda: self.poll() or len(self.of(port)) >= count, timeout_s=10)
        return self.of(port)

    def blind_spot(self, topic):
        self.poll()
        return self.collector.sink.blind_spots.get(topic, "")


@contextmanager
def recording(*pids, **options):
    recorder = Recorder(pids, **options)
    try:
        yield recorder
    finally:
        recorder.close()


def make_certificate(folder):
    """One file, with its key."""
    path = folder / "localhost.pem"
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command = ["openssl", "req", "-x509", *kind, "-subj", "/CN=localhost", "-keyout", "-"]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


def start_server(rig, *certificate, host="127.0.0.1", port=None, prefix=()):
    port = port or free_port()
    command = [*prefix, sys.executable, "-S", socket_server.__file__, host, port, *certificate]
    return rig.start(list(map(str, command))).await_ready(), port


def tls_context(version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    return context


def connect(port, context=None, host="127.0.0.1"):
    """It connects at its first request, and again when the server has hung up."""
    if context:
        return http.client.HTTPSConnection(host, port, timeout=20, context=context)
    return http.client.HTTPConnection(host, port, timeout=20)


def ask(client, path, method="GET", body=None, **headers):
    sent_ns = time.monotonic_ns()
    client.request(method, path, body, headers)
    reply = client.getresponse()
    first, first_ns = reply.read(1), time.monotonic_ns()
    body = first + reply.read()
    return Timing(sent_ns, first_ns, time.monotonic_ns(), body)


def answers(port, context=None, path="/"):
    client = connect(port, context)
    with suppress(OSError):
        client.request("GET", path)
        status = client.getresponse().status
        client.close()
        return status == 200
    return False
