import inspect
import os
import sys

import boto3
import pytest
from google.cloud import storage
from s3fs import S3FileSystem
from tensorflow.python.lib.io import _pywrap_file_io

from beam_jobs import registry
from beam_jobs.cli import synthetic
from tests.beam_jobs.runners.servers import free_port, server


def refusing_urls(function):
    def guarded(*arguments):
        assert "gs://" not in repr(arguments[:2]), "TensorFlow was about to go to Google"
        return function(*arguments)

    return guarded


@pytest.fixture(scope="package")
def gcs(tmp_path_factory):
    """The bucket gs://bucket on an emulator."""
    folder, port = tmp_path_factory.mktemp("gcs"), free_port()
    arguments = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
        "--in-memory",
        "--quiet",
    ]
    with server(arguments, port, folder / "log", cwd=folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        # TensorFlow's own client knows no emulator, and no guard in Python sees its sockets.
        for name, function in vars(_pywrap_file_io).items():
            if inspect.isbuiltin(function):
                patch.setattr(_pywrap_file_io, name, refusing_urls(function))
        yield storage.Client.create_anonymous_client().create_bucket("bucket", project="test")


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """The bucket s3://bucket on an emulator."""
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    arguments = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with server(arguments, port, folder / "log"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it was made for
        yield boto3.resource("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]).create_bucket(
            Bucket="bucket"
        )
        S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="package")
def job_inputs(tmp_path_factory):
    """A small input for each job."""
    folder = tmp_path_factory.mktemp("inputs")
    paths = {name: folder / name for name in registry.JOBS} | {"har": folder / "har.tar.gz"}
    synthetic.write_videos(paths["yt8m"], 4, 6)
    paths["records"] = folder / "flowers.csv"
    synthetic.demo_flowers(paths["records"])
    paths["sequences"] = folder / "features.parquet"
    synthetic.demo_sequences(paths["sequences"])
    synthetic.write_har(paths["har"], 60)
    synthetic.demo_sensors(paths["sensors"])
    synthetic.write_clips(paths["audio"], 16)
    synthetic.write_tiles(paths["sentinel2"], 6)
    (paths["audio"] / "real" / "broken.wav").write_text("no sound")
    return paths
