from transforms.har import number_lines
from transforms.io.ledger import Ledger
from transforms.io.sources import Source


def read(text, width):
    source, ledger = Source("a.csv", "a.csv", len(text), data=text.encode()), Ledger()
    batches = number_lines.read_numbers([source], width, ledger)
    return [row for _, values in batches for row in values.tolist()], ledger


def test_the_rows_of_a_text_table_are_not_compared_with_each_other(monkeypatch):
    comparisons = []

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    monkeypatch.setattr(
        number_lines, "split_cells", lambda line: list(map(Counted, line.split(",")))
    )
    rows, ledger = read("".join(f"user{number},walking\n" for number in range(500)), 2406)
    [reject] = ledger.rejects
    assert (
        not rows and reject["detail"] == "no row holds numbers; its first row starts with 'user0'"
    )
    assert len(comparisons) <= 500


def test_titles_and_numbered_headers_are_passed_over():
    rows, ledger = read("My data\n1,2,3\n4,5,6\nMy data\n7,8,9\n0,1,2\n", 3)
    assert rows == [[4, 5, 6], [7, 8, 9], [0, 1, 2]]
    assert ledger.notes == {"title and header rows passed over": 3}
