import threading

import pytest

from transforms.decode import spare_cores


@pytest.mark.parametrize(("cores", "most"), [(1, 10), (4, 1), (4, 0)])
def test_without_cores_or_room_the_calling_thread_works(cores, most):
    with spare_cores.granted(cores):
        found = list(spare_cores.mapped(lambda _: threading.get_ident(), range(3), most))
    assert found == [threading.get_ident()] * 3


def test_no_more_than_the_most_are_taken_ahead():
    items = iter(range(100))
    with spare_cores.granted(8):
        results = spare_cores.mapped(str, items, 3)
        assert (next(results), next(items)) == ("0", 3)
        assert list(results) == [str(number) for number in range(1, 100) if number != 3]


def test_the_first_items_error_is_raised_though_a_later_one_fails_sooner():
    later_failed = threading.Event()

    def fail(item):
        assert item or later_failed.wait(60)
        later_failed.set()
        raise ValueError(f"item {item}")

    with spare_cores.granted(2), pytest.raises(ValueError, match="item 0"):
        list(spare_cores.mapped(fail, range(20), 5))
