"""Inputs of which the store refuses a part."""

import functools

import numpy as np
import pytest

import shardmill
from beam_jobs import Audio, JobError
from shardmill import storage
from shardmill.storage.objects import BLOCK_BYTES
from tests import inputs
from tests.beam_jobs.stores.proxy import refusal
from transforms.sentinel2.rasters import open_raster


def test_a_refused_block_is_not_the_end_of_a_clip(proxy, tmp_path):
    sound = np.tile(inputs.tone(500, 100, 48_000)[:, None], 2)
    data = inputs.clip(sound, 48_000, subtype="PCM_24")
    assert len(data) > BLOCK_BYTES
    url = f"{proxy.bucket}/clips/train/tone/long.wav"
    storage.write(url, data)
    refused = []

    def refuse_the_second_block(request):
        first_byte = int(request.headers.get("range", "bytes=0-")[6:].partition("-")[0])
        if first_byte >= BLOCK_BYTES and len(refused) < 2:
            refused.append(request)
            return refusal(request, 403, "AccessDenied")
        return None

    job = Audio(input=f"{proxy.bucket}/clips", output=tmp_path, windows=True, duration=2)
    message = f"(?s){url}: .*AccessDenied"
    with proxy.watching(refuse_the_second_block), pytest.raises(JobError, match=message):
        job.run()
    assert not (tmp_path / "manifest.json").exists()
    job.run()
    assert len(list(shardmill.iter_examples(tmp_path, "train"))) == 50


def test_a_refused_request_is_not_a_damaged_raster(proxy, tmp_path):
    pixels = np.arange(96 * 96).reshape(96, 96)
    path = inputs.write_raster(tmp_path / "a.tif", pixels, (500000, 10, 0, 5000000, 0, -10))
    url = f"{proxy.bucket}/rasters/a.tif"
    storage.write(url, path.read_bytes())

    def read():
        with open_raster(url) as raster:
            return raster.read(1)

    def refuse(number, request):
        return refusal(request, 403, "AccessDenied") if len(proxy.requests) == number else None

    with proxy.watching() as requests:
        np.testing.assert_array_equal(read(), pixels)
    assert len(requests) > 2
    for number in range(1, len(requests) + 1):
        rule = functools.partial(refuse, number)
        with proxy.watching(rule), pytest.raises(OSError, match=url):
            read()
