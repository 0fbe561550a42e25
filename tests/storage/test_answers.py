"""Only an outage is retried, and any other answer of a store is said as it is."""

import datetime
import json
import time
from pathlib import Path

import pytest

from ppx_hooks import extensions as ext
from ppx_hooks.storage import location
from ppx_hooks.storage.remote import client
from tests.storage import servers
from tests.support import idle_trainer


def for_each_key(code, key="run/a"):
    """S3 answers a deletion with 200, and gives the error of each key in the body."""
    error = f"<Error><Key>{key}</Key><Code>{code}</Code><Message>No.</Message></Error>"
    return 200, f"<DeleteResult>{error}</DeleteResult>"


def train(s3, *more, step=lambda manager, batch: None):
    parts = [ext.Checkpoint(keep=1, background=False), *more]
    idle_trainer(step, max_epochs=3, out_dir=s3.run, extensions=parts).run([0])


def test_a_role_that_may_not_delete_is_refused_before_the_first_update(s3):
    s3.proxy.fault = lambda r: for_each_key("AccessDenied", *r.deletes) if r.deletes else None
    with pytest.raises(PermissionError, match=r"not delete.*s3:DeleteObject.*AccessDenied"):
        train(s3, step=lambda *_: pytest.fail("An update was made."))


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (for_each_key("AccessDenied"), PermissionError, "refused"),
        (for_each_key("InvalidObjectState"), OSError, "InvalidObjectState"),
        ((400, "<Error><Code>ExpiredToken</Code></Error>"), PermissionError, "have expired"),
        ((409, "<Error><Code>DirectoryIsNotEmpty</Code></Error>"), OSError, "409"),
        ((200, "<html>Log in to the proxy"), OSError, "server's address"),
    ],
)
def test_an_answer_that_is_no_outage_is_raised_at_once(s3, answer, error, words):
    s3.proxy.fault = lambda request: answer if request.deletes else None
    with pytest.raises(error, match=words) as caught:
        location(f"{s3.run}/a").remove()
        location(s3.run).wait()
    assert not isinstance(caught.value, ConnectionError)
    assert sum(bool(request.deletes) for request in s3.proxy.requests) == 1


def test_a_passing_error_for_one_key_is_retried(s3):
    s3.write("run/a", b"a")
    answers = [for_each_key("InternalError")]
    s3.proxy.fault = lambda request: answers.pop() if request.deletes and answers else None
    location(f"{s3.run}/a").remove()
    location(s3.run).wait()
    assert (answers, s3.names()) == ([], set())


def test_credentials_that_cannot_be_renewed_are_said_to_have_expired(s3, monkeypatch):
    soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=1)
    keys = {"Version": 1, "AccessKeyId": servers.KEY, "SecretAccessKey": servers.SECRET}
    Path("keys").write_text(json.dumps(keys | {"Expiration": soon.isoformat()}))
    Path("login.sh").write_text("cat keys && rm keys")  # It works once, as a session that ends.
    Path("config").write_text("[default]\ncredential_process = sh login.sh\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    with pytest.raises(PermissionError, match=r"have expired.*Log in again"):
        location(f"{s3.run}/a").write_bytes(b"a")
        location(s3.run).wait()


def test_a_part_that_fails_late_or_often_is_sent_again_by_itself(s3, monkeypatch):
    def fault(request):
        if request.query.get("partNumber") == "2" and pauses:
            time.sleep(pauses.pop())
            return 503

    # The first failure comes after any other request would have been given up.
    monkeypatch.setitem(client._LIMITS, "usual", (60, 5, 0.1))
    pauses, s3.proxy.fault = [0] * 6 + [0.2], fault
    location(f"{s3.run}/a").write_bytes(bytes(9 << 20))
    location(s3.run).wait()
    parts = [request.query.get("partNumber") for request in s3.proxy.requests]
    assert (parts.count("1"), parts.count("2"), s3.sizes()) == (1, 8, {"a": 9 << 20})


def test_a_folder_is_deleted_after_all_that_it_holds(s3):
    keys = ["run/a/state.pt", "run/a/shards/0.bin", "run/a/shards/deep/1.bin"]
    for key in [*keys, "run/ab"]:
        s3.write(key, b"x")
    location(f"{s3.run}/a").remove()
    location(s3.run).wait()
    order = [key for request in s3.proxy.requests for key in request.deletes]
    assert set(order) == {*keys, "run/a/shards/deep", "run/a/shards", "run/a"}
    for number, key in enumerate(order):
        assert not any(later.startswith(f"{key}/") for later in order[number:])
    assert s3.names() == {"ab"}


def test_a_record_that_the_store_refuses_does_not_end_the_run(s3, capsys):
    s3.proxy.fault = lambda request: 403 if request.key.endswith("status.json") else None
    train(s3)
    assert s3.names("run/checkpoints/") == {"iter_3.pt"}
    assert "The record of the run is not up to date" in capsys.readouterr().err
