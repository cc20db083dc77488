import numpy as np
import pytest
import tensorflow as tf

import beam_jobs
import shardmill
from schemas.frames import VIEWS
from tests import inputs
from tests.beam_jobs.serving.conftest import audioset_clip, rated_video
from tests.beam_jobs.serving.records import assert_served, training_records
from tests.outputs import manifest
from tests.release.cases import CASES
from tests.release.values import expected
from transforms.audio.clips import read_clip
from transforms.io.sources import Source

NOT_IN_RAW_INPUT = {"id", "label", "labels", "tile_id", "geotransform", "srid"}


@pytest.mark.parametrize(
    ("name", "view"),
    [("frames", view) for view in VIEWS]
    + [(name, None) for name in ("videos", "har", "mel", "waveform", "tiles")],
)
def test_it_gives_what_training_saw(made, name, view):
    data = made(name)
    served, records = data.module(view)(data.batch), training_records(data, view)
    assert_served(served, records)
    carried = {n for n in records[0] if n.startswith("segment_") and view != "segments"}
    assert set(records[0]) - set(served) <= NOT_IN_RAW_INPUT | carried
    assert not {"label", "labels", "acc_mask"} & set(served)


def test_lines_with_and_without_labels_in_tf_data(made):
    data = made("har")
    lines = [data.batch[0].rsplit(",", 6)[0], *data.batch[1:]]
    [served] = tf.data.Dataset.from_tensors(lines).map(data.module(None))
    assert_served(served, training_records(data))


def _tile(**changed):
    return inputs.tile_example(inputs.tile_arrays(0, nobs=5, size=6, real=5) | changed)


def _video(rgb, audio):
    return inputs.sequence_example({"id": b"x"}, {"rgb": rgb, "audio": audio})


@pytest.mark.parametrize(
    ("name", "view", "bad", "fault"),
    [
        ("har", None, "1,2,3", "input 1: wrong count"),
        ("har", None, "nan" + ",1" * 2399, "input 1: the line is not numbers"),
        ("har", None, "1e60" + ",1" * 2399, "input 1: acc is not finite"),
        ("har", None, "1," + ",1" * 2398, "could not correctly convert"),
        ("har", None, "1" + ",1" * 2405, "input 1: label is not one-hot"),
        ("frames", "all", b"\xff\xff", "(?i)invalid|could not parse"),
        ("frames", "all", inputs.example({"mean_rgb": np.ones(8)}), "input 1: .* no frames"),
        ("frames", "all", _video(np.ones((2, 8), "u1"), np.ones((3, 4), "u1")), "unequal"),
        ("frames", "all", _video([b"1234", b"123456789012"], np.ones((2, 4), "u1")), "8 bytes"),
        ("frames", "segments", inputs.video("x"), "input 1: the video has no rated segments"),
        ("frames", "segments", rated_video("x", 1), "input 1: segment outside"),
        ("videos", None, inputs.video("x", mean_rgb=np.ones(8)), "input 1: a frame-level record"),
        ("videos", None, inputs.example({"mean_rgb": np.full(8, np.nan)}), "not finite"),
        ("videos", None, inputs.example({"mean_rgb": np.ones(7)}), "ParseSequenceExample"),
        ("mel", None, np.zeros(0), "input 1: the waveform has no samples"),
        ("waveform", None, np.array([np.inf]), "input 1: the waveform is not finite"),
        ("tiles", None, _tile(x10=np.full((5, 6, 6, 4), 70000)), "input 1: x10 has a value"),
        ("tiles", None, _tile(x20=np.ones((5, 3, 6, 3))), "input 1: wrong shape: x20"),
        ("tiles", None, inputs.tile_example(inputs.tile_arrays(0, 6, 6)), "input 1: wrong shape"),
    ],
)
def test_bad_input_is_refused(made, name, view, bad, fault):
    data = made(name)
    with pytest.raises(tf.errors.InvalidArgumentError, match=fault):
        data.module(view)([data.batch[0], bad])


@pytest.mark.parametrize("batch", [np.ones((1, 200), np.int16), np.ones(200), ["a"]])
def test_a_batch_of_the_wrong_type_or_shape_is_refused(made, batch):
    with pytest.raises(ValueError, match="the module takes"):
        made("mel").module(None)(batch)


def test_a_job_with_its_own_decoding_needs_its_own_front_end():
    class Doubled(beam_jobs.Har):
        def decode(self, sources, schema, ledger):
            yield from ()

    with pytest.raises(ValueError, match="Doubled has its own decode"):
        beam_jobs.serving_module(CASES["har"].data, Doubled)


def test_the_manifest_says_in_which_units_the_transform_takes_means(made):
    for name, units in (("frames", "quantized"), ("videos", "dequantized")):
        assert manifest(made(name).folder)["schema"]["details"]["transform_takes"] == units


@pytest.mark.parametrize(
    ("name", "view"),
    [("yt8m", None), ("yt8m", "frames"), ("har", None), ("audio", None), ("mtlcc", None)],
)
def test_format_1_serves_as_in_its_release(name, view):
    released = expected(CASES[name])
    raw, wanted = released["raw"], released["served"][view or "default"]
    if name == "audio":
        clip = read_clip(Source("x", "x", len(raw), data=raw), 1000, 64, True)
        raw = clip.windows.ravel()[: clip.num_samples]
    served = beam_jobs.serving_module(CASES[name].data, view=view)([raw])
    for feature in set(wanted) - NOT_IN_RAW_INPUT:
        np.testing.assert_allclose(served[feature].numpy(), wanted[feature], 0, 1e-4)


def test_without_a_front_end_it_takes_staged_features():
    case = CASES["centred"]
    staged = {"x": np.float32([[100, 3, -1]])}
    served = beam_jobs.serving_module(case.data, case.job_class)(staged)
    np.testing.assert_allclose(
        served["x"], beam_jobs.load_transform(case.data, case.job_class)(staged)["x"]
    )


def test_scenes_take_staged_features():
    module = beam_jobs.serving_module(CASES["scenes"].data)
    [specs] = module.specs
    served = module({n: np.ones([1, *s.shape[1:]], s.dtype.name) for n, s in specs.items()})
    assert served["x10"].numpy()[0, 0, 0, 0, 0] == pytest.approx(2e-4)
    assert served["doy"].numpy().tolist() == [[pytest.approx(1 / 365), 0]]
    assert set(served) <= set(shardmill.read_manifest(CASES["scenes"].data).features)


def test_the_default_view_is_all_wherever_it_is_listed(made):
    data = made("audioset")
    records = training_records(data, "all")
    assert_served(data.module(None)(data.batch), records)
    assert_served(beam_jobs.load_transform(data.folder)(data.batch), records)
    assert data.module("first_half")(data.batch)["num_frames"].numpy().tolist() == [6, 6, 6]


def test_clip_times_are_demanded_only_where_a_step_uses_them(made):
    module = made("audioset with a step").module(None)
    served = module([audioset_clip(0, end_time_seconds=[90.0])])
    assert np.isnan(served["start_time_seconds"]).all()
    assert served["end_minute"].numpy().tolist() == pytest.approx([1.5])
    with pytest.raises(tf.errors.InvalidArgumentError, match="0: end_time_seconds is missing"):
        module([audioset_clip(0, start_time_seconds=[80.0])])
