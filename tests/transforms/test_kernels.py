"""Each compiled loop against its NumPy twin."""

import numpy as np
import pytest

from beam_jobs import run
from beam_jobs.cli import synthetic
from shardmill.format.features import Feature
from tests import inputs
from tests.outputs import python, shard_hashes
from transforms import columns as cols
from transforms import kernels
from transforms.decode.totals import of_records
from transforms.frames.pooling import pool_frames
from transforms.har.number_kernel import parse_clean
from transforms.har.number_lines import parse_lines


def both(function, *arguments):
    with kernels.used():
        compiled = function(*arguments)
    return compiled, function(*arguments)


def test_pooling_gives_the_same_bits():
    videos = [inputs.frames(n, n, 45)[:, 8:] for n in (1, 2, 3, 10, 11, 14, 257, 600)]
    videos.append(np.full((140_000, 45), 255, np.uint8)[:, 8:])  # its squares overflow a uint32
    views, names = ["second_half", "all", "first_half"], ["std", "top5", "mean", "x3", "max"]
    compiled, plain = both(pool_frames, videos, views, names, (4 / 255, -2.0))
    for view in views:
        for name in names:
            np.testing.assert_array_equal(compiled[view][name], plain[view][name], strict=True)


def raw(shape, **settings):
    return Feature("x", shape=shape, encoding="raw", stored_dtype="uint16", **settings)


@pytest.mark.parametrize(
    "feature",
    [
        Feature("x"),
        Feature("x", shape=(7,), scale=2.0, offset=1e6),
        Feature("x", shape=(5,), length="length"),
        Feature("x", shape=(5, 3), mask="mask"),
        raw((5, 4, 3), length="length", nodata=0, shift="shifts", scale=(1.0, -2.0, 3.0)),
        raw((5, 3), shift="length", nodata=7),
        raw((5, 24, 24, 3), length="length", nodata=0, scale=(1.0, -2.0, 3.0)),
        raw((5, 397, 2), length="length"),
        raw((None, 3), offset=-2.0),
    ],
    ids=lambda feature: str(feature.shape),
)
def test_reductions_agree(feature):
    random = np.random.default_rng(0)
    shapes = [[size or row + 1 for size in feature.shape] for row in range(40)]
    columns = {
        "x": cols.as_column(feature, [random.integers(0, 9, shape) for shape in shapes]),
        "length": random.integers(0, 6, 40),
        "mask": random.integers(0, 2, (40, 5)),
        "shifts": random.integers(-1000, 0, (40, 5)),
    }
    compiled, plain = both(of_records, {"x": feature}, columns)
    np.testing.assert_array_equal(compiled[:3, :-2], plain[:3, :-2])
    np.testing.assert_allclose(compiled, plain, rtol=1e-9, atol=1e-9)


def test_the_spread_far_from_zero_is_kept():
    values = np.float32(1e7) + np.random.default_rng(0).integers(0, 3, (999, 4)).astype(np.float32)
    compiled, _ = both(of_records, {"x": Feature("x", shape=(4,))}, {"x": values})
    np.testing.assert_allclose(compiled[4, :4] / 999, values.astype(float).var(0), rtol=1e-12)


def test_numbers_are_rounded_as_through_float64():
    random = np.random.default_rng(0)
    values = random.normal(size=4000) * 10.0 ** random.integers(-46, 40, 4000)
    near = random.normal(size=1000).astype(np.float32)
    middles = (near.astype(float) + np.nextafter(near, np.float32(9))) / 2
    forms = ("%.18e", "%r", "%.3f", "%.30f", "%.7G", "%d")
    cells = [form % value for form in forms for value in (*values.tolist(), *middles.tolist())]
    cells += ["-0.0", "0e999", "16777217", "00012.5", "1.", "1e+0005", "0." + "0" * 40 + "123"]
    cells += ["1" * 18, "1" * 19, "9" * 30 + ".5", "1" * 18 + ".0000000000000001"]
    out = np.empty((len(cells), 2), np.float32)
    is_sure = parse_clean([f"1.000000,{cell}".encode() for cell in cells], out)
    with np.errstate(over="ignore"):
        expected = np.array([float(cell) for cell in cells]).astype(np.float32)
    assert out[is_sure, 1].tobytes() == expected[is_sure].tobytes()
    assert is_sure.mean() > 0.5


@pytest.mark.parametrize("line", b"|1|1,|1,2,|1,2,3|1,2\0|1,2\x003,4|1,2\n3,4|1,2e|1,-".split(b"|"))
def test_a_line_that_is_not_clean_leaves_its_neighbours_alone(line):
    out = np.empty((4, 2), np.float32)
    assert parse_clean([b"5,6", line, b"7,8", line], out).tolist() == [True, False, True, False]
    assert out[::2].tolist() == [[5, 6], [7, 8]]


def test_a_clean_line_may_have_one_line_ending():
    endings = [b"", b"\n", b"\r\n", b"\r", b"\n\n", b"\n\r\n"]
    out = np.empty((6, 2), np.float32)
    is_sure = parse_clean([b"5,6" + ending for ending in endings], out)
    assert is_sure.tolist() == [True, True, True, False, False, False]
    assert out[:3].tolist() == 3 * [[5, 6]]


def test_damaged_lines_fare_alike():
    random, line = np.random.default_rng(0), b"-1.250000000000000000e+01,12,0.5,3.0000000000E-2\r\n"
    for _ in range(3000):
        at, byte = random.integers(len(line)), random.choice(list(b"09/:,.-+eE \0\xb1"), 1)
        changed = line[:at] + bytes(byte.tolist()) * random.integers(2) + line[at + 1 :]
        compiled, plain = both(parse_lines, [line, changed], 4)
        np.testing.assert_array_equal(compiled, plain, strict=True, err_msg=repr(changed))


def test_a_large_input_gives_the_same_bytes(tmp_path, monkeypatch):
    synthetic.write_videos(tmp_path / "in", 1, 9)
    run("yt8m", input=tmp_path / "in", output=tmp_path / "plain")
    monkeypatch.setattr(kernels, "FROM_INPUT_BYTES", 0)
    monkeypatch.setattr("transforms.frames.pooling._add_sums", None)
    run("yt8m", input=tmp_path / "in", output=tmp_path / "compiled")
    assert shard_hashes(tmp_path / "compiled") == shard_hashes(tmp_path / "plain")


@pytest.fixture(scope="module")
def cache_trials(tmp_path_factory):
    """Each call's result and whether it compiled, from one new process that tries both cases."""
    code = """
import numba.core.event, numpy as np, os, pathlib, sys
from beam_jobs._transforms.kernels import kernel
from beam_jobs._transforms.frames.pooling_kernels import looked_up_sums

def call(function):
    with numba.core.event.install_recorder("numba:compile") as compiled:
        total = function(np.ones((3, 1), np.uint8), np.arange(2.0))
    print(total[0], bool(compiled.buffer))

numba.config.CACHE_DIR = sys.argv[1]
for pattern, size in ("none", 0), ("*.nbi", 0), ("*.nbc", 99), ("none", 0):
    for path in pathlib.Path(sys.argv[1]).rglob(pattern):
        os.truncate(path, size)
    call(kernel()(looked_up_sums.__wrapped__))

numba.config.CACHE_LOCATOR_CLASSES = "UserProvidedCacheLocator"  # and none is provided
numba.config.CACHE_DIR = ""
for _ in range(2):
    call(looked_up_sums)
"""
    lines = python(code, tmp_path_factory.mktemp("cache")).splitlines()
    return {"cut short": lines[:4], "no folder": lines[4:]}


def test_without_a_folder_for_its_code_a_process_compiles_once(cache_trials):
    assert cache_trials["no folder"] == ["3.0 True", "3.0 False"]


def test_kept_code_that_is_cut_short_is_replaced(cache_trials):
    assert cache_trials["cut short"] == ["3.0 True", "3.0 True", "3.0 True", "3.0 False"]
