"""What `rollback` and `index` share: a data set's folder, `--json`, and plain errors."""

import sys
from collections.abc import Callable, Sequence

from schemas.errors import JobError
from shardmill.commands.display import printable
from shardmill.commands.invocation import parser_for
from transforms.io import storage


def run(name: str, about: str, argv: Sequence[str], edit: Callable[[str, bool], None]) -> int:
    """`edit` is given the folder, and whether to print JSON."""
    parser = parser_for(name, about, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    try:
        edit(storage.absolute(arguments.path), arguments.json)
    except Exception as error:
        is_expected = isinstance(error, JobError) or storage.io_error_behind(error)
        if not is_expected or isinstance(error, BrokenPipeError):
            raise
        print(f"{parser.prog}: error: {printable(error)}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    return 0
