import asyncio
import os

import pytest
from gcsfs.core import GCSFileSystem
from s3fs import S3FileSystem

from shardmill import storage
from shardmill.storage import retries
from tests.beam_jobs.runners.conftest import gcs, s3  # noqa: F401
from tests.beam_jobs.stores.proxy import Proxy

_STORES = {"s3": ("s3", "AWS_ENDPOINT_URL"), "gcs": ("gs", "STORAGE_EMULATOR_HOST")}


def pytest_generate_tests(metafunc):
    if "proxy" in metafunc.fixturenames and "way" not in metafunc.fixturenames:
        # Whole jobs are slow, and what they test lies above the differences between the stores.
        stores = ["s3"] if {"nights", "s3_proxy"} & {*metafunc.fixturenames} else list(_STORES)
        metafunc.parametrize("proxy", stores, indirect=True, scope="module")


def forget_clients():
    """A client keeps the endpoint that it was made for."""
    S3FileSystem.clear_instance_cache()
    GCSFileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def proxy(request):
    """Stands between this process and an empty `proxy.bucket`. Retries do not wait."""
    request.getfixturevalue(request.param)
    scheme, variable = _STORES[request.param]
    sleep = asyncio.sleep
    with Proxy(os.environ[variable]).serving() as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, proxy.url)
        patch.setattr(asyncio, "sleep", lambda seconds, result=None: sleep(0, result))
        patch.setattr(retries, "LIMIT_SECONDS", 0)
        proxy.bucket = f"{scheme}://bucket"
        forget_clients()
        yield proxy
        storage.delete_tree(proxy.bucket)
        forget_clients()


@pytest.fixture
def s3_proxy(proxy):
    """`proxy`, for a test that runs only on S3."""
    return proxy
