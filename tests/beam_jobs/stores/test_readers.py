"""The readers on a bucket, with `storage_options` and with a cache."""

import json
import os
import pickle
import traceback
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import beam_jobs
import shardmill
from shardmill import storage
from tests.beam_jobs.stores.proxy import Proxy, refusal
from tests.shardmill.reading.numbered import indexed, iterated, loaded, write_numbered

SECRET = "very-secret"
ALL = list(range(60))


def upload(folder, url):
    for name in storage.files_under(str(folder)):
        storage.write(storage.join(url, name), (folder / name).read_bytes())
    return url


@pytest.fixture(scope="module")
def private(s3):
    """Yields a second endpoint of the bucket, which only its `options` lead to."""
    with Proxy(os.environ["AWS_ENDPOINT_URL"]).serving() as endpoint:
        endpoint.options = {"key": "reader", "secret": SECRET, "endpoint_url": endpoint.url}
        yield endpoint
    s3.objects.filter(Prefix="readers/").delete()


@pytest.fixture(scope="module")
def url(private, tmp_path_factory):
    folder = write_numbered(tmp_path_factory.mktemp("numbered"), [[20] * 3])
    return upload(folder, "s3://bucket/readers/numbered")


@pytest.fixture
def options(private, url, monkeypatch):
    """Returns the argument `storage_options`, and fails any request that is made without it."""
    store_of = storage.store_of

    def checked(path):
        assert storage.is_local(path) or storage.options_of(path), f"{path} has lost its options"
        return store_of(path)

    monkeypatch.setattr(storage, "store_of", checked)
    return {"storage_options": private.options}


@pytest.mark.parametrize("read", [iterated, indexed, loaded])
def test_a_cached_shard_is_requested_once(private, url, options, tmp_path, read):
    with private.watching() as requests:
        for _ in range(2):
            assert sorted(read(url, cache_dir=tmp_path, **options)) == ALL
    of_shards = [request.kind for request in requests if request.name.endswith(".tfrecord")]
    assert sorted(of_shards) == ["get"] * 3 + ["head"] * 3
    assert all("Credential=reader/" in request.headers["authorization"] for request in requests)
    assert sorted(read(url, **options)) == ALL


def test_copies_keep_the_options_and_states_do_not(url, options):
    examples, source = (
        reader(url, "train", **options) for reader in (shardmill.iter_examples, shardmill.source)
    )
    next(examples)
    state = examples.state_dict()
    examples.load_state_dict(json.loads(json.dumps(state)))
    assert len(list(pickle.loads(pickle.dumps(examples)))) == 59
    assert pickle.loads(pickle.dumps(source))[42]["n"] == 42
    manifest = shardmill.read_manifest(f"{url}/manifest.json", **options)
    follower, shard = shardmill.Follower(), f"{url}/{manifest.shards[0].path}"
    assert len(list(follower.read(shard, **options))) == 20
    assert len(list(shardmill.iter_records(shard, **options))) == 20
    states = [state, shardmill.mix([examples, examples]).state_dict(), follower.state()]
    assert SECRET.encode() not in pickle.dumps(states)
    assert SECRET not in repr([examples, source, manifest])


def test_a_refusal_names_the_file_and_not_the_secret(private, url, options):
    with (
        private.watching(lambda request: refusal(request, 403, "AccessDenied")),
        pytest.raises(PermissionError, match=r"manifest\.json") as caught,
    ):
        shardmill.source(url, "train", **options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_other_functions_take_the_options(private, url, options):
    weights = shardmill.class_weights(url, "train[:6]", **options)
    assert weights == pytest.approx({0: 2 / 3, 1: 1, 2: 2, 3: 1})
    with pytest.raises(ValueError, match="no class ids of its own"):
        shardmill.original_class_ids(url, [0], **options)


def test_serving_and_pipelines_take_the_options(private):
    local = Path(__file__).parents[2] / "release/format1/har/data"
    url = upload(local, "s3://bucket/readers/har")
    options, line = {"storage_options": private.options}, ",".join(["0.5"] * 24 + ["1", "0", "0"])
    expected = beam_jobs.load_transform(local)(line)
    with private.watching() as requests:
        np.testing.assert_equal(beam_jobs.load_transform(url, **options)(line), expected)
        assert any("/transform" in request.name for request in requests)
    example = next(shardmill.iter_examples(local, "train"))
    with private.watching() as requests:
        unscaled = shardmill.unscale(url, example, **options)
        np.testing.assert_equal(unscaled, shardmill.unscale(local, example))
        assert len(requests) == 1
    labels = [int(example["label"]) for example in shardmill.iter_examples(local, "train")]
    with private.watching() as requests:
        with beam.Pipeline("FnApiRunner") as pipeline:
            records = pipeline | beam_jobs.ReadDataset(url, "train", **options)
            assert_that(records | beam.Map(lambda pair: int(pair[1]["label"])), equal_to(labels))
        assert any(request.kind == "get" and ".tfrecord" in request.name for request in requests)
