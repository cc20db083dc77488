"""Puts the report's sections together into one HTML page, and writes the page to a file."""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from shardmill import storage
from shardmill.commands import invocation
from shardmill.commands.display import printable
from shardmill.commands.report import sections
from shardmill.commands.report.charts import as_html
from shardmill.commands.report.samples import gallery, sample_splits
from shardmill.errors import DataLossError
from shardmill.format.manifest import Manifest, read_manifest
from shardmill.reading.output_files import explaining_failure, replacing

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: light-dark(#556, #aab) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { margin: 0; overflow-wrap: anywhere } h2 { margin: 1.5em 0 .4em; font-size: 1.2em }
h3 { margin: 1em 0 .2em; font-size: 1em; font-weight: 500; overflow-wrap: anywhere }
p, figcaption, th { color: var(--soft) } p { margin: .3em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .15em 1.4em .15em 0; border-bottom: 1px solid var(--line) }
.scroll { overflow: auto; max-height: 40em } .runs td { white-space: nowrap }
.warnings { margin: 1em 0; padding: .6em 1em; border-left: 4px solid #d62728 }
.warnings { background: #d6272818; overflow-wrap: anywhere } .warnings h2 { margin: 0 }
ul { margin: .3em 0; padding-left: 1.2em } code { font-weight: 700 }
.row { display: flex; flex-wrap: wrap; gap: .8em 2em; align-items: start }
figure { margin: 0 } figcaption { font-size: .85em } svg, .wide { width: 340px; height: 150px }
.square { width: 170px; height: 170px; image-rendering: pixelated } img, svg { display: block }
polyline { fill: none; stroke-width: 1.4 } .axis { fill: none; stroke: var(--soft) }
svg text { font-size: 11px; fill: var(--soft) }
.legend span { display: inline-block; margin-right: 1.2em } .key .legend span { display: block }
figure .legend { max-width: 340px; font-size: .85em; overflow-wrap: anywhere }
.small svg { width: 255px; height: 113px } .small svg text { font-size: 14px }
i { display: inline-block; height: .7em; width: .7em; margin-right: .4em }
"""


def main(argv: Sequence[str]) -> int:
    description = "Write one self-contained HTML page that shows what is in a data set."
    examples = ["out/videos", "gs://bucket/videos --output videos.html"]
    parser = invocation.parser_for("report", description, examples, bare_files=False)
    parser.add_argument("path", metavar="PATH", help="a data set's folder or URL")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the page to write, by default report.html in the data set's folder, or in the "
        "current folder if the data set is at a URL",
    )
    return invocation.run(parser, argv, _report)


def _report(arguments: argparse.Namespace) -> int:
    output = storage.plain_path(arguments.output or "")
    if not storage.is_local(output):
        raise invocation.WrongUsageError(
            f"--output {output} is a URL. Write a local file, and copy it there."
        )
    manifest = read_manifest(storage.plain_path(arguments.path))
    folder = manifest.folder if storage.is_local(manifest.folder) else "."
    target = Path(output or Path(folder, "report.html"))
    _write(target, page(manifest))
    print(printable(target))
    return 0


def _write(target: Path, content: str) -> None:
    """Writes the page, and leaves any earlier page as it was if that fails."""
    with explaining_failure(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            # A pipe or a device, such as /dev/stdout, must be written to and never replaced.
            target.write_text(content, encoding="utf-8")
            return
    file = Path(os.path.realpath(target))  # A link is followed, so that it is not replaced.
    with replacing(file) as draft, explaining_failure(file):
        draft.write_text(content, encoding="utf-8")


def page(manifest: Manifest) -> str:
    """Returns the report as an HTML document that needs no other file and runs no script.

    Raises:
        DataLossError: The manifest's record counts contradict each other.
    """
    if fault := next(manifest.count_faults(), None):
        raise DataLossError(manifest.folder, fault)
    samples = sample_splits(manifest)
    parts = (
        [f"<h1>{as_html(manifest.folder)}</h1>"],
        sections.warnings(manifest),
        sections.overview(manifest, list(samples)),
        sections.run_history(manifest),
        sections.class_balance(manifest, list(samples)),
        sections.input_histograms(manifest),
        sections.value_histograms(manifest, samples),
        sections.channel_ranges(manifest),
        gallery(manifest, samples),
        sections.rejects(manifest),
    )
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{as_html(manifest.folder)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(itertools.chain(*parts))
        + "\n</body></html>\n"
    )
