"""What we post to a webhook or a collector, and what we say when it is not taken."""

import base64
from contextlib import closing, suppress

import pytest
from support import free_port

from tailcause._http import Handler, Server
from tailcause.report import poster


def posted(replies, login=""):
    """Each post's path and login as they arrived, and what was said."""
    port, posts, said, left = free_port(), [], [], list(replies)

    class Receiver(Handler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            posts.append((self.path, self.headers["Authorization"]))
            self.reply(*left.pop(0))

    with closing(Server(str(port), Receiver)):
        post = poster.poster(
            f"http://{login}127.0.0.1:{port}/s3cret?k=1", str, "posts", said.append
        )
        while left:
            with suppress(OSError):
                post("{}")
    return posts, said


def test_a_login_is_sent_and_each_new_refusal_is_said_without_it():
    rejected = (200, "application/json", b'{"partialSuccess": {"rejectedLogRecords": "1"}}')
    replies = [(400, "text/plain"), (400, "text/plain"), rejected, (200, "application/json", b"{}")]
    posts, said = posted(replies, "u:hunter%402@")
    assert set(posts) == {("/s3cret?k=1", f"Basic {base64.b64encode(b'u:hunter@2').decode()}")}
    assert len(said) == 3
    assert ("400" in said[0], "rejected" in said[1], "again" in said[2]) == (True, True, True)
    assert "hunter" not in str(said)
    assert "s3cret" not in str(said)


def test_a_receiver_that_is_down_is_named_by_its_host_alone(monkeypatch):
    monkeypatch.setattr(poster, "_RETRY", 0)
    said = []
    post = poster.poster(
        f"http://u:s3cret@127.0.0.1:{free_port()}/s3cret", str, "posts", said.append
    )
    with pytest.raises(OSError, match="no answer") as failure:
        post("{}")
    assert "127.0.0.1" in said[0]
    assert "s3cret" not in f"{said} {failure.value!r} {failure.value.__context__!r}"
