"""The full distribution as a user gets it: without pins, outside the checkout, on Python 3.13.

`make test-full-install` installs it and passes its Python as `--full-python`. The jobs run there.
The tests themselves run in the pinned environment, which makes the inputs and the expected values.
"""

import json
import os
import pickle
from pathlib import Path

import av
import numpy as np
import pytest
import tensorflow as tf

from beam_jobs.cli import synthetic
from tests.conftest import OFFLINE, ROOT
from tests.inputs import dequantized, tone
from tests.outputs import by_id, command, serialized, shard_hashes, values_of

# Every process of a job runs this at its start, and then notes the input files that it opens.
NOTE_OPENED_FILES = """
import os, runpy, sys
runpy.run_path({offline!r})
os.environ.setdefault("LAUNCHER_PID", str(os.getpid()))

def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".tfrecord"):
        if os.environ["LAUNCHER_PID"] != str(os.getpid()):
            with open("opened-by-workers", "a") as log:
                print(os.getpid(), arguments[0], file=log)

sys.addaudithook(note)
"""
LOAD = """
import pickle, sys, shardmill
with open("loaded.pickle", "wb") as file:
    pickle.dump(list(shardmill.load(sys.argv[1], "train").as_numpy_iterator()), file)
"""


@pytest.fixture(scope="module")
def installed(pytestconfig, tmp_path_factory):
    """Returns a function that runs a program of the new environment in a given folder."""
    python = pytestconfig.getoption("full_python")
    assert python, "Run these tests with `make test-full-install`."
    site = tmp_path_factory.mktemp("site")
    offline = str(OFFLINE / "sitecustomize.py")
    (site / "sitecustomize.py").write_text(NOTE_OPENED_FILES.format(offline=offline))
    environment = os.environ | {"PYTHONPATH": str(site)}
    # Compiling only the modules that the jobs import is much faster than compiling all at install.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(name, *arguments, cwd):
        program = Path(python).with_name(name)
        return command(*arguments, program=(program,), cwd=cwd, env=environment)

    return run


def run_job(installed, folder, *arguments):
    """Writes a data set to `folder / "out"`, and returns the job's summary."""
    done = installed("shardmill", *arguments, "--output", "out", "--json", cwd=folder)
    return json.loads(done.stdout)


def readers(folder):
    """Returns the ids of the worker processes that opened input files, and those files."""
    lines = (folder / "opened-by-workers").read_text().splitlines()
    pids, paths = zip(*(line.split(" ", 1) for line in lines))
    return set(pids), set(map(Path, paths))


def assert_pooled(out, source):
    """Compares every video and view with stock TensorFlow's parsing and NumPy's float64 pooling."""
    views = {view: by_id(out, f"train/{view}") for view in ("all", "first_half", "second_half")}
    videos = serialized(sorted(source.iterdir()))
    assert [len(records) for records in views.values()] == [len(videos)] * 3
    for video in map(tf.train.SequenceExample.FromString, videos):
        context = values_of(video.context)
        for name in ("rgb", "audio"):
            steps = video.feature_lists.feature_list[name].feature
            quantized = [np.frombuffer(step.bytes_list.value[0], np.uint8) for step in steps]
            frames, half = dequantized(np.array(quantized)), len(steps) // 2
            parts = {"all": frames, "first_half": frames[:half], "second_half": frames[half:]}
            for view, part in parts.items():
                record = views[view][context["id"][0].decode()]
                assert list(record["labels"]) == list(context["labels"])
                np.testing.assert_allclose(record[f"mean_{name}"], part.mean(axis=0), atol=1e-5)
                np.testing.assert_allclose(record[f"std_{name}"], part.std(axis=0), atol=1e-5)


@pytest.fixture(scope="module")
def large_input(tmp_path_factory):
    """About 115 MB, which is enough for worker processes and gives each of two several units."""
    folder = tmp_path_factory.mktemp("videos")
    synthetic.write_videos(folder, files=6, videos_per_file=75)
    return folder


@pytest.fixture(scope="module")
def on_processes(installed, large_input, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    run_job(installed, folder, "yt8m", "--input", large_input, "--workers", 2)
    return folder


def test_it_runs_on_python_3_13_and_takes_nothing_from_the_checkout(installed, tmp_path):
    code = (
        "import sys, importlib.util\n"
        "print('{}.{}'.format(*sys.version_info))\n"
        "print(importlib.util.find_spec('beam_jobs').origin)\n"
        "print(importlib.util.find_spec('shardmill').origin)"
    )
    version, *origins = installed("python", "-c", code, cwd=tmp_path).stdout.splitlines()
    assert version == "3.13"
    assert [Path(origin).is_relative_to(ROOT) for origin in origins] == [False, False]


def test_the_real_frame_level_video(installed, real_data, tmp_path):
    source = real_data / "yt8m" / "frames"
    run_job(installed, tmp_path, "yt8m", "--input", source)
    assert_pooled(tmp_path / "out", source)


def test_the_whole_folder_of_real_files(installed, real_data, tmp_path):
    """It has 589 video-level records. Among those, its one frame-level record is a bad record."""
    source = real_data / "yt8m"
    run_job(installed, tmp_path, "yt8m", "--input", source, "--max-bad-records", 1)
    records = by_id(tmp_path / "out", "validate/all")
    assert len(records) == 589
    for record in serialized(list((source / "video").iterdir())):
        expected = values_of(tf.train.Example.FromString(record).features)
        np.testing.assert_equal(records[expected["id"][0].decode()], expected)


def test_a_large_input_is_decoded_by_worker_processes(on_processes, large_input):
    pids, paths = readers(on_processes)
    assert len(pids) == 2 and paths == set(large_input.iterdir())
    assert_pooled(on_processes / "out", large_input)


def test_dask_workers_write_the_same_bytes(installed, on_processes, large_input, tmp_path):
    options = ("--input", large_input, "--workers", 2, "--runner", "DaskRunner")
    summary = run_job(installed, tmp_path, "yt8m", *options)
    assert "on 2 Dask workers at this machine" in summary["notices"]
    assert shard_hashes(tmp_path / "out") == shard_hashes(on_processes / "out")


def write_tone(path, hertz, container_format, codec, title_encoding):
    """Writes 3 s of a tone at 16 kHz. The title is in the given encoding, except in bare AAC."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_format) as container:
        container.metadata["title"] = "cafe au lait"
        stream = container.add_stream(codec, 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32([tone(hertz, seconds=3)]), "fltp", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    title = "café au lait".encode(title_encoding)[: len("cafe au lait")]
    path.write_bytes(path.read_bytes().replace(b"cafe au lait", title))


def test_compressed_clips_keep_their_pitch_whatever_their_tags(installed, tmp_path):
    clips = {
        "low/utf8.mp3": (500, "mp3", "libmp3lame", "utf-8"),
        "low/latin1.mp3": (750, "mp3", "libmp3lame", "latin-1"),
        "high/utf8.m4a": (1000, "ipod", "aac", "utf-8"),
        "high/latin1.m4a": (1250, "ipod", "aac", "latin-1"),
        "high/bare.aac": (1500, "adts", "aac", "utf-8"),
    }
    for name, arguments in clips.items():
        write_tone(tmp_path / "clips" / name, *arguments)
    for name in ("low/latin1.mp3", "high/latin1.m4a"):
        assert b"caf\xe9 au lait" in (tmp_path / "clips" / name).read_bytes()

    options = ("--input", "clips", "--scale", "magnitude", "--normalize", "none")
    run_job(installed, tmp_path, "audio", *options)
    installed("python", "-c", LOAD, "out", cwd=tmp_path)
    records = pickle.loads((tmp_path / "loaded.pickle").read_bytes())

    assert sorted(record["id"].decode() for record in records) == sorted(clips)
    for record in records:
        hertz = clips[record["id"].decode()][0]
        expected = np.abs(tf.signal.stft(np.float32(tone(hertz)), 512, 256))
        # An encoder may begin with silence, so the first frames are left out.
        spectrum, expected = record["stft"][20:].mean(axis=0), expected[20:].mean(axis=0)
        assert spectrum.argmax() == hertz * 512 / 16000
        np.testing.assert_allclose(spectrum, expected, atol=0.1 * expected.max())
