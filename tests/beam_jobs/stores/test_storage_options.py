"""An input with its own endpoint and credentials, while the output keeps the usual ones."""

import json
import pickle
import threading
import traceback

import pytest

from beam_jobs.audio import Audio
from beam_jobs.cli import main, synthetic
from schemas.errors import UsageError
from schemas.input_access import InputAccess
from shardmill import storage
from tests.beam_jobs.output.test_convert import NIGHTLY
from tests.beam_jobs.stores.proxy import Proxy, refusal
from tests.outputs import tree

SECRET = "hush,hush/+9"


@pytest.fixture
def theirs(proxy):
    """A second endpoint for `proxy.bucket`."""
    with Proxy(f"http://127.0.0.1:{proxy._port}").serving() as second:
        yield second


def publish(url, content):
    """Writes an object that anyone may read. The emulator of GCS checks no permissions."""
    public = {"s3_additional_kwargs": {"ACL": "public-read"}} if url.startswith("s3") else None
    storage.write(storage.with_options(url, public), content)


def upload(folder, url):
    for name, content in tree(folder).items():
        publish(f"{url}/{name}", content)


def access(settings, input="s3://theirs/in", **options):
    job = Audio(input=input, output="s3://ours/out", input_storage_option=settings, **options)
    return InputAccess.of(job)


def test_values_are_spelled_as_for_pandas():
    expected = {
        "anon": False,
        "requester_pays": True,
        "secret": "0123",
        "key": "123",
        "client_kwargs": {"region_name": "eu-west-1", "verify": False},
        "config_kwargs": {"read_timeout": 2.5},
    }
    settings = ["anon=false", "requester_pays=True", "secret=0123", "key=123"]
    settings += ['client_kwargs={"verify": false}', "client_kwargs.region_name=eu-west-1"]
    assert access([*settings, "config_kwargs.read_timeout=2.5"]).options == expected
    assert access(expected).options == expected


@pytest.mark.parametrize(
    "settings, input, message",
    [
        ([SECRET], "s3://a/b", "setting 1 is not of the form KEY=VALUE"),
        ([f"token={{{SECRET}"], "s3://a/b", "the value of token is not valid JSON"),
        ([f"secret={SECRET}"], "clips", "names no URL.*protocol=s3"),
        ([f"secret={SECRET}"], ["s3://a/b", "gs://a/b"], "several kinds of store"),
    ],
)
def test_wrong_settings_are_refused_without_their_values(settings, input, message):
    with pytest.raises(UsageError, match=message) as caught:
        access(settings, input)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_which_urls_get_the_options():
    def reached(given):
        urls = ["s3://other/a", "s3://ours/out/a", "s3://ours/outer", "gs://a/b"]
        with given.applied():
            return [u for u in [*urls, "https://a/b", "https://ab/b"] if storage.options_of(u)]

    on_s3 = ["s3://other/a", "s3://ours/outer"]
    assert reached(access("anon=true")) == on_s3
    assert reached(access(["anon=true", "protocol=s3"], "items.json")) == on_s3
    assert reached(access("anon=true", "clips", metadata="test=gs://a/t.csv")) == ["gs://a/b"]
    assert reached(access("headers.Authorization=x", "https://a/items.json")) == ["https://a/b"]


def test_a_job_that_travels_without_its_input_keeps_the_options():
    job = Audio(input="s3://theirs/in", output="out", input_storage_option="anon=true")
    object.__setattr__(job, "input", ())
    assert InputAccess.of(pickle.loads(pickle.dumps(job))) == InputAccess(
        {"anon": True}, ("s3://",), (job.output,)
    )


def test_the_options_reach_a_runs_own_threads_and_no_others():
    found = []

    def look():
        found.append(storage.options_of("s3://theirs/a"))
        yield

    with access("anon=true").applied(), storage.InheritingThreadPool(1) as pool:
        pool.submit(next, look()).result()
        other = threading.Thread(target=next, args=[look()])
        other.start()
        other.join()
    for _ in access("anon=true").applied_to(look()):
        next(look())
    assert found == [{"anon": True}, {}, {"anon": True}, {}]


def test_a_url_keeps_its_endpoint_through_join_and_pickle(proxy, theirs):
    publish(f"{proxy.bucket}/own/a", b"text")
    options = {"endpoint_url": theirs.url, "anon": True}
    folder = pickle.loads(pickle.dumps(storage.with_options(f"{proxy.bucket}/own/", options)))
    with proxy.watching() as ours:
        (entry,) = storage.walk(storage.absolute(folder))
        assert storage.read(entry.path) == b"text"
    assert not ours and [request.kind for request in theirs.requests] == ["list", "get"]
    assert not any("authorization" in request.headers for request in theirs.requests)


def test_every_request_to_a_requester_pays_bucket_says_who_pays(proxy, theirs):
    is_s3 = proxy.bucket.startswith("s3")
    storage.write(f"{proxy.bucket}/paid/a", b"text")
    options = {"endpoint_url": theirs.url, "requester_pays": is_s3 or "payer"}
    folder = storage.with_options(f"{proxy.bucket}/paid", options)
    (entry,) = storage.walk(folder)
    assert storage.matching(storage.join(folder, "*")) == [entry.path]
    assert storage.read_if_unchanged(entry) == b"text"
    with storage.open_read(entry.path) as file:
        assert file.read() == b"text"
    found = {
        request.headers.get("x-amz-request-payer") or request.query.get("userProject")
        for request in theirs.requests
    }
    assert found == {"requester" if is_s3 else "payer"}


def test_a_secret_that_the_store_repeats_is_hidden(proxy):
    path = storage.with_options(f"{proxy.bucket}/a", {"key": "them", "secret": SECRET})
    with (
        proxy.watching(lambda request: refusal(request, 400, f"Wrong {SECRET}")),
        pytest.raises(OSError, match=r"Wrong \*\*\*") as caught,
    ):
        storage.read(path)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_job_reads_with_one_identity_and_writes_with_another(s3_proxy, theirs, tmp_path, capfd):
    synthetic.write_clips(tmp_path, 2)
    (tmp_path / "table.csv").write_text("file_name,kind\nfake/000000.wav,x\nreal/000001.wav,y\n")
    upload(tmp_path, "s3://bucket/theirs")
    arguments = ["audio", "--input", "s3://bucket/theirs", "--output", "s3://bucket/ours", "--json"]
    arguments += ["--metadata", "s3://bucket/theirs/table.csv", "--columns", "label=kind"]
    arguments += ["--workers", "1", "--input-storage-option", "key=them", f"secret={SECRET}"]
    arguments += ["--input-storage-option", f"client_kwargs.endpoint_url={theirs.url}"]
    with s3_proxy.watching() as ours:
        assert main([*arguments, "--dry-run"]) == 0
        assert main(arguments) == 0
    printed = capfd.readouterr()
    splits = json.loads(printed.out.splitlines()[-1])["splits"]
    assert sum(split["num_records"] for split in splits.values()) == 2
    assert all("theirs" in request.target for request in theirs.requests)
    assert all("Credential=them/" in r.headers["authorization"] for r in theirs.requests)
    assert not [r.target for r in ours if "theirs" in r.target or SECRET.encode() in r.body]
    assert SECRET not in printed.out + printed.err
    job = Audio(input="s3://a/b", output="out", input_storage_option={"secret": SECRET})
    assert SECRET not in repr(job) + repr(InputAccess.of(job))


def test_convert_reads_with_the_inputs_options(proxy, theirs, tmp_path):
    upload(NIGHTLY, f"{proxy.bucket}/public")
    arguments = ["convert", "--input", f"{proxy.bucket}/public", "--output", str(tmp_path)]
    arguments += ["--format", "parquet", "--split", "test", "--workers", "1"]
    arguments += ["--input-storage-option", "anon=true", f"endpoint_url={theirs.url}"]
    with proxy.watching() as ours:
        assert main(arguments) == 0
    assert not ours and list(tmp_path.rglob("*.parquet"))
