"""What `rollback` and `index` share: a data set's folder, `--json`, and plain errors."""

import sys
from collections.abc import Callable, Sequence

from beam_jobs.output.reporting import explain_io_error
from schemas.errors import JobError
from shardmill import storage
from shardmill.commands.display import printable
from shardmill.commands.invocation import parser_for


def run(name: str, about: str, argv: Sequence[str], edit: Callable[[str, bool], None]) -> int:
    """`edit` is given the folder, and whether to print JSON."""
    parser = parser_for(name, about, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    path = storage.absolute(arguments.path)
    try:
        edit(path, arguments.json)
    except JobError as error:
        message, status = str(error), error.exit_status
    except Exception as error:
        cause = storage.io_error_behind(error)
        if not cause or isinstance(error, BrokenPipeError):
            raise
        message, status = explain_io_error(cause, path), 1
    else:
        return 0
    print(f"{parser.prog}: error: {printable(message)}", file=sys.stderr)
    return status
