import pickle
import shutil

import pytest

from beam_jobs import load_transform
from tests.beam_jobs.serving.records import assert_served, training_records
from tests.release.cases import CASES


@pytest.mark.parametrize("view", ["frames", "segments"])
def test_a_pickle_takes_a_list_without_the_data_set(made, view, tmp_path):
    data = made("frames")
    pickled = pickle.dumps(load_transform(shutil.copytree(data.folder, tmp_path / "copy")))
    shutil.rmtree(tmp_path / "copy")
    assert_served(pickle.loads(pickled)(data.batch, view), training_records(data, view))


def test_bad_input_raises_value_error(made):
    data = made("har")
    transform = load_transform(data.folder)
    for raw, fault in (
        ([data.batch[0], "1,2"], "input 1: .*wrong count"),
        ([], "empty"),
        (None, "bytes or text"),
        ({"speed": [1]}, "not speed"),
    ):
        with pytest.raises(ValueError, match=fault):
            transform(raw)
    with pytest.raises(ValueError, match="a data set of scenes takes no serialized tile"):
        load_transform(CASES["scenes"].data)(b"tile")
