"""The Flex Template's entry point. Dataflow passes each parameter as `--name=value`."""

import argparse
import shlex

from beam_jobs.cli import as_process, main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--job", required=True)
    parser.add_argument("--options", default="", help="the job's flags, as on a command line")
    known, others = parser.parse_known_args()
    as_process(lambda: main([known.job, *shlex.split(known.options), *others]))
