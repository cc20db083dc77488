import pytest

from beam_jobs import Batch, Feature, JobError, Ledger, Origin, Schema, Source
from transforms.decode.loop import DecodeLoop

SOURCE = Source("a", "/in/a", 1)
SCHEMA = Schema.of(
    [Feature("x", shape=(2,)), Feature("y", "int64", label=True)],
    classes=["cat", "dog"],
    labels_are_names=True,
)


def checked(x, y, numbers=None, split="train"):
    ledger = Ledger()
    origins = [Origin(SOURCE, number) for number in numbers or range(len(x))]
    batch = Batch(split, origins, {"x": x, "y": y})
    [passed] = DecodeLoop(SCHEMA, ledger).run(lambda *_: [batch], [SOURCE])
    return passed.columns["y"].tolist(), [(r["record"], r["reason"]) for r in ledger.rejects]


def test_bad_records_are_rejected_and_the_others_stay():
    x = [[1, 2], [1, float("nan")], [1e60, 0], [0, 0], [0, 0], [0, 0]]
    assert checked(x, ["dog", "cat", "cat", "bird", 2, 0]) == (
        [1, 0],
        [(1, "not finite"), (2, "not finite"), (3, "unknown class"), (4, "label out of range")],
    )


def test_an_input_record_goes_in_whole_or_not_at_all():
    assert checked([[0, 0]] * 4, [0, 5, 6, 1], numbers=[0, 0, 0, 1]) == (
        [1],
        [(0, "label out of range")],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2, 3]], [0]), r"x has the shape \[3\], not \[2\]"),
        (([[1, 2]], [0, 1]), "2 values of y for 1 records"),
        (([[1, 2]], [0.5]), "y has values that int64 cannot hold"),
        (([[1, 2]], [0], None, "../up"), "cannot name a split"),
    ],
)
def test_a_fault_of_the_job_fails_it(arguments, message):
    with pytest.raises(JobError, match=f"/in/a: .*{message}"):
        checked(*arguments)
