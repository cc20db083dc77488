"""Images and lists of labels whose length differs from record to record."""

import json
import shutil
import warnings

import numpy as np
import pytest

import shardmill
from beam_jobs import Feature, FileJob, Schema
from tests import inputs

LABELS = [[0], [0, 1], [], [2, 0], [], [3]]
IMAGES = {
    "video": ((None, 2, 3, 2), ("time", "y", "x", "band")),
    "strip": ((None, 3), ("y", "x")),
    "still": ((2, 3), ("y", "x")),
}


def images(number):
    """Every value of an image differs from the others, so each flip can be told."""
    shapes = {name: [size or 2 + number for size in shape] for name, (shape, _) in IMAGES.items()}
    return {name: 1 + np.arange(np.prod(shape)).reshape(shape) for name, shape in shapes.items()}


class Clips(FileJob):
    name = "clips"

    def schema(self):
        stored = {"encoding": "raw", "stored_dtype": "uint16"}
        features = [
            Feature(name, "float32", *layout, **stored, length="steps" if name == "video" else None)
            for name, layout in IMAGES.items()
        ]
        labels = Feature("labels", "int64", (None,), ("label",), label=True)
        return Schema.of([*features, Feature("n", "int64"), Feature("steps", "int64"), labels])

    def records(self, source):
        for number, labels in enumerate(LABELS):
            yield images(number) | {"n": number, "steps": 2 + number, "labels": labels}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    source = inputs.write_files(root / "in", {"a": "x"})
    Clips(input=source, output=root / "out", normalize="none", workers=1).run(quiet=True)
    return root / "out"


@pytest.fixture(params=["index", "no index"])
def labelled(request, clips, tmp_path):
    if request.param == "index":
        return clips
    copy = shutil.copytree(clips, tmp_path / "copy")
    content = json.loads((copy / "manifest.json").read_text())
    for shard in content["splits"]["train"]["shards"]:
        del shard["index"]
    (copy / "manifest.json").write_text(json.dumps(content))
    return copy


def examples_of(reader, folder, **options):
    for item in getattr(shardmill, reader)(folder, "train", **options):
        if "batch_size" in options:
            yield from (dict(zip(item, row)) for row in zip(*item.values()))
        else:
            yield item


def flipped(image, axes, along):
    return np.flip(image, [axes.index(axis) for axis in along])


@pytest.mark.parametrize("reader", ["load", "iter_examples"])
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 4}, {"max_frames": 4}, {"temporal_samples": 9}], ids=str
)
def test_all_images_of_a_record_are_flipped_alike(clips, reader, options):
    plain = {int(example["n"]): example for example in examples_of(reader, clips, **options)}
    seen = set()
    for example in examples_of(reader, clips, augment=True, seed=0, repeat=8, **options):
        original = plain[int(example["n"])]
        [along] = [
            along
            for along in ("", "y", "x", "yx")
            if all(
                np.array_equal(example[name], flipped(original[name], axes, along))
                for name, (_, axes) in IMAGES.items()
            )
        ]
        seen.add(along)
    assert len(seen) == 4


@pytest.mark.parametrize("reader", ["load", "iter_examples", "source"])
def test_max_frames_cuts_a_length_that_is_read_without_its_feature(clips, reader):
    examples = examples_of(reader, clips, features=["steps"], max_frames=4)
    assert sorted(int(example["steps"]) for example in examples) == [2, 3, 4, 4, 4, 4]


def test_class_weights_warn_of_records_with_several_labels(labelled):
    with pytest.warns(UserWarning, match="'train' have several labels") as caught:
        weights = shardmill.class_weights(labelled, "train")
    assert weights == {0: 0.5, 1: 1.5, 2: 1.5, 3: 1.5}
    assert [warning.filename for warning in caught] == [__file__]


def test_class_weights_warn_only_of_the_chosen_records_and_classes(labelled):
    def warns(split, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            shardmill.class_weights(labelled, split, **options)
        return bool(caught)

    assert warns("train", classes=[2, 0])
    assert not warns("train", classes=[1, 2, 3])
    for position, example in enumerate(shardmill.source(labelled, "train")):
        assert warns(f"train[{position}:{position + 1}]") == (len(example["labels"]) > 1)
