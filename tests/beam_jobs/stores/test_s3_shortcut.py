"""The shortcut to small objects sends what the S3 client would send, and leaves failures to it.

Each test has a server, and thus a client, of its own, and makes one request at a time.
"""

import base64
import dataclasses
import datetime
import json
import zlib

import aiobotocore.session
import botocore.auth
import pytest
from s3fs import S3FileSystem

from shardmill import storage
from shardmill.storage import s3_shortcut
from tests.beam_jobs.stores.proxy import Answer, Proxy, refusal

DATA = b"0123456789"
MODIFIED = 1_700_000_000
OBJECT = Answer(206, DATA, {"last-modified": "Tue, 14 Nov 2023 22:13:20 GMT"})
ODD_KEYS = ["a b+c", "100%25 %", "größe/音.wav", "/a//b/../c", "a?b=c&d#e", "~!*'();:@$,[]\\\t"]


@pytest.fixture
def server():
    """Answers every request with `OBJECT`, unless a test sets another rule."""
    with Proxy(emulator="").serving() as server:
        server.rule = lambda request: OBJECT
        yield server
    S3FileSystem.clear_instance_cache()


def read(server, name, bucket="bucket", **options):
    url = storage.with_options(f"s3://{bucket}/{name}", {"endpoint_url": server.url, **options})
    return storage.read_if_unchanged(storage.Entry(url, len(DATA), MODIFIED))


def senders(server):
    """Tells who sent each request. Only the client numbers its tries."""
    return ["client" if "amz-sdk-request" in r.headers else "shortcut" for r in server.requests]


def essentials(request):
    only_informative = ("amz-sdk-request", "amz-sdk-invocation-id", "user-agent")
    return request.target, {k: v for k, v in request.headers.items() if k not in only_informative}


@pytest.fixture
def stopped_clock(monkeypatch):
    """Makes equal requests have equal signatures."""
    monkeypatch.setattr(
        botocore.auth, "get_current_datetime", lambda: datetime.datetime(2026, 1, 1)
    )


def check_same_requests(server, monkeypatch, **options):
    """Reads the odd keys in both ways, and returns the last request of the shortcut."""
    for key in ["the first/ü", *ODD_KEYS]:
        assert read(server, key, **options) == DATA
    with monkeypatch.context() as patch:
        patch.setattr(s3_shortcut.Shortcut, "_download_like", None)  # calling it fails
        for key in ODD_KEYS:
            assert read(server, key, **options) == DATA
    count = len(ODD_KEYS)
    assert senders(server) == ["client"] + ["shortcut"] * count + ["client"] * count
    sent = [essentials(request) for request in server.requests[1:]]
    assert sent[:count] == sent[count:]
    return server.requests[count]


@pytest.mark.parametrize(
    ("options", "header", "value"),
    [
        ({"key": "a", "secret": "b", "token": "c"}, "x-amz-security-token", "c"),
        ({"anon": True}, "authorization", None),
        ({"requester_pays": True}, "x-amz-request-payer", "requester"),
        (
            {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "abc"}},
            "x-amz-server-side-encryption-customer-key",
            "YWJj",
        ),
    ],
)
def test_requests_equal_the_clients(server, stopped_clock, monkeypatch, options, header, value):
    assert check_same_requests(server, monkeypatch, **options).headers.get(header) == value


def test_a_virtual_host_is_reached_through_the_clients_proxy(server, stopped_clock, monkeypatch):
    host = f"localhost:{server.server_port}"
    config = {"proxies": {"http": server.url}, "s3": {"addressing_style": "virtual"}}
    last = check_same_requests(
        server, monkeypatch, endpoint_url=f"http://{host}", config_kwargs=config
    )
    assert last.target.startswith(f"http://bucket.{host}/")  # only a proxy is told the whole URL


def test_each_bucket_is_signed_for_the_region_that_it_redirected_to(server):
    def check_region(request):
        region = "eu-west-1" if request.target.startswith("/far/") else "us-east-1"
        if f"/{region}/s3/" in request.headers["authorization"]:
            return OBJECT
        error = f"<Error><Code>AuthorizationHeaderMalformed</Code><Region>{region}</Region></Error>"
        return Answer(400, error.encode())

    server.rule = check_region
    for bucket in ("far", "near", "far", "near"):
        assert read(server, "a", bucket) == DATA
    assert senders(server) == ["client", "client", "client", "shortcut", "shortcut"]
    assert [request.target for request in server.requests[3:]] == ["/far/a", "/near/a"]


def test_credentials_are_refreshed(server, tmp_path, monkeypatch):
    source = tmp_path / "credentials.json"
    (tmp_path / "config").write_text(f"[profile brief]\ncredential_process = cat '{source}'\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    # botocore refreshes credentials that have less than ten minutes left before each use.
    soon = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=9)).isoformat()
    for name in ("old", "new"):
        keys = {"AccessKeyId": name, "SecretAccessKey": name, "SessionToken": name}
        source.write_text(json.dumps({"Version": 1, "Expiration": soon, **keys}))
        assert read(server, "a", profile="brief") == DATA
        assert f"Credential={name}/" in server.requests[-1].headers["authorization"]
        assert server.requests[-1].headers["x-amz-security-token"] == name
    assert senders(server) == ["client", "shortcut"]


@pytest.mark.parametrize(
    "options",
    [
        {"config_kwargs": {"signature_version": "s3"}},
        {"s3_additional_kwargs": {"ResponseContentType": "/a"}},
        {"session": aiobotocore.session.AioSession()},
    ],
    ids=["an old signature", "a query", "the user's session"],
)
def test_what_a_template_cannot_repeat_is_left_to_the_client(server, options):
    assert [read(server, key, **options) for key in "ab"] == [DATA, DATA]
    assert senders(server) == ["client", "client"]


def with_checksum_of(data):
    checksum = base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
    return dataclasses.replace(OBJECT, headers={**OBJECT.headers, "x-amz-checksum-crc32": checksum})


@pytest.mark.parametrize(
    "failure",
    [
        Answer(503, b"9876543210"),
        Answer(204),
        Answer(206, is_lost=True, body=b"9876543210"),
        dataclasses.replace(with_checksum_of(DATA), body=b"9876543210"),
    ],
    ids=["busy", "no content", "cut off", "damaged"],
)
def test_the_client_takes_over_for_a_while_after_a_failure(server, monkeypatch, failure):
    monkeypatch.setattr(s3_shortcut, "PAUSE_DOWNLOADS", 1)
    server.rule = lambda request: failure if len(server.requests) == 2 else with_checksum_of(DATA)
    assert [read(server, key) for key in "abcd"] == [DATA] * 4
    assert senders(server) == ["client", "shortcut", "client", "client", "shortcut"]


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (404, "NoSuchKey")])
def test_an_error_is_the_clients_own(server, status, code):
    server.rule = lambda r: refusal(r, status, code) if r.name == "bad" else OBJECT
    with pytest.raises(OSError, match="s3://bucket/bad") as without_shortcut:
        read(server, "bad")
    assert read(server, "good") == DATA
    with pytest.raises(OSError, match="s3://bucket/bad") as with_shortcut:
        read(server, "bad")
    assert senders(server) == ["client", "client", "shortcut", "client"]
    assert repr(with_shortcut.value) == repr(without_shortcut.value)


@pytest.mark.parametrize(
    "changed",
    [
        dataclasses.replace(OBJECT, body=DATA + b"x"),
        dataclasses.replace(OBJECT, body=DATA[:-1]),
        dataclasses.replace(OBJECT, headers={"last-modified": "Tue, 14 Nov 2023 22:13:21 GMT"}),
    ],
    ids=["longer", "shorter", "newer"],
)
def test_a_changed_object_is_noticed(server, changed):
    assert read(server, "a") == DATA
    server.rule = lambda request: dataclasses.replace(
        changed, headers={**changed.headers, "content-length": len(changed.body)}
    )
    assert read(server, "b") is None
    assert senders(server)[:2] == ["client", "shortcut"]
