"""A threaded server that writes each reply in its own way. Arguments: HOST PORT [CERTIFICATE]."""

import contextlib
import os
import socket
import ssl
import sys
import tempfile
import threading
import time

PAUSE_S, CHUNKS, BIG_BYTES = 0.03, 5, 3_000_000
OK = b"HTTP/1.1 200 OK\r\nDate: Thu, 01 Jan 1970 00:00:00 GMT\r\nServer: test\r\n"
SMALL = OK + b"Content-Length: 8\r\n\r\nanswered"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
EVENTS = OK + b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
BIG = OK + b"CONTENT-LENGTH:%d\r\n\r\n" % BIG_BYTES
TOKEN, LAST = b"1a\r\ndata: 0\r\n\r\nHTTP/1.1 200 \n\n\r\n", b"0\r\n\r\n"
TRICKLE = [PAUSE_S, TOKEN] * CHUNKS

# Bytes are one write, a tuple is one gathered write, and a number is a pause.
REPLIES = {
    "/": [SMALL],
    "/slow": [PAUSE_S, SMALL],
    "/late-body": [SMALL[:-8], PAUSE_S, SMALL[-8:]],
    "/by-line": [b"HTTP/1.1 200 OK\r\n", b"X: %300d\r\n" % 1, SMALL[17:-10], b"\r\n", SMALL[-8:]],
    "/empty": [b"HTTP/1.1 204 No Content\r\n\r\n"],
    "/head": [BIG],
    "/interim": [b"HTTP/1.1 100 Continue\r\n\r\n", PAUSE_S, SMALL],
    "/big": [BIG, *[bytes(BIG_BYTES // 3), PAUSE_S] * 2, bytes(BIG_BYTES // 3)],
    "/big-chunks": [CHUNKED, *[b"10000\r\n" + bytes(0x10000) + b"\r\n", 0.002] * 8, LAST],
    "/one-chunk": [CHUNKED, PAUSE_S, TOKEN, LAST],
    "/file": [BIG, "file"],
    "/events": [EVENTS, *TRICKLE, LAST],
    "/chunks": [CHUNKED, *TRICKLE, LAST[:3], b"Trailer: x\r\n\r\n"],
    "/gathered": [
        (EVENTS, b""),
        *[PAUSE_S, (TOKEN[:1], TOKEN[1:2], b"\r\n", TOKEN[4:-2], b"\r\n")] * CHUNKS,
        (LAST,),
    ],
    "/until-close": [OK + b"Connection: close\r\n\r\n", *TRICKLE, "close"],
    "/stalled": [EVENTS, 1.2, *TRICKLE, LAST],
    "/mute": ["wait"],
    "/mute-stream": [EVENTS, "wait"],
    "/stuck-stream": [EVENTS, *TRICKLE, "wait"],
    "/late": ["wait", SMALL],
    "/late-until-close": ["wait", OK + b"\r\nanswered", "close"],
    "/done": [EVENTS, TOKEN, PAUSE_S, b"e\r\ndata: [DONE]\n\n\r\n", "wait"],
    "/crash": ["close"],
    "/half": [SMALL[:-4], "close"],
    "/never": [60.0],
    "/upgrade": [b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n", "echo"],
}  # fmt: skip


def echo(connection):
    while data := connection.recv(4096):
        connection.sendall(data)


def reply(connection, path):
    for step in REPLIES[path]:
        if isinstance(step, bytes):
            connection.sendall(step)
        elif isinstance(step, tuple):
            connection.sendmsg(step)
        elif isinstance(step, float):
            time.sleep(step)
        elif step == "file":
            with tempfile.TemporaryFile() as file:
                file.truncate(BIG_BYTES)
                connection.sendfile(file)
        elif step == "wait":  # for the client to close its side
            connection.recv(1)
        elif step == "echo":
            echo(connection)
        else:
            connection.shutdown(socket.SHUT_RDWR)


def serve(connection, context):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError), connection:
        if context:
            connection = context.wrap_socket(connection, server_side=True)
        elif connection.recv(4, socket.MSG_PEEK) not in (b"GET ", b"POST", b"HEAD"):
            echo(connection)
        with connection, connection.makefile("rb") as lines:
            while request := lines.readline().split():
                headers = dict(line.split()[:2] for line in iter(lines.readline, b"\r\n"))
                if b"Expect:" in headers:
                    connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                body_bytes, is_early = int(headers.get(b"Content-Length:", 0)), b"Early:" in headers
                lines.read(0 if is_early else body_bytes)
                if port := headers.get(b"Relay:"):
                    with socket.create_connection(("127.0.0.1", int(port))) as upstream:
                        upstream.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                        upstream.recv(4096)
                reply(connection, request[1].decode())
                lines.read(body_bytes if is_early else 0)


def main(host, port, certificate=None):
    context = None
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, int(port)), family=family, reuse_port=True) as listener:
        os.write(1, b"\n")
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0], context)).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
