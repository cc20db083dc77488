"""Passes Beam's `--s3_*` and `--aws_*` options on to s3fs, through which shardmill uses S3."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_beam_options: dict[str, Any] = {}


@contextlib.contextmanager
def configured(beam_options: Mapping[str, Any]) -> Iterator[None]:
    """Applies Beam's options to all of this process's S3 requests until the block ends."""
    before = dict(_beam_options)
    _beam_options.update(beam_options)
    try:
        yield
    finally:
        _beam_options.clear()
        _beam_options.update(before)


def use_in_this_process(beam_options: Mapping[str, Any]) -> None:
    """Applies Beam's options until the next call. This is for a worker that serves many runs."""
    if _beam_options != beam_options:
        _beam_options.clear()
        _beam_options.update(beam_options)


def s3fs_arguments() -> dict[str, Any]:
    """Returns the options that currently apply, as keyword arguments for s3fs."""
    options = _beam_options or _options_of_a_cluster_worker()
    given = {k: v for k, v in options.items() if k.startswith(("s3_", "aws_")) and v}
    if not given:
        return {}
    from apache_beam.io.aws.clients.client_options import get_client_kwargs
    from apache_beam.options.pipeline_options import S3Options

    arguments = get_client_kwargs(given, S3Options) | {"api_version": given.get("s3_api_version")}
    return {"client_kwargs": {key: value for key, value in arguments.items() if value is not None}}


def _options_of_a_cluster_worker() -> Mapping[str, Any]:
    """Returns the pipeline's options if this process is a cluster's worker, and otherwise none."""
    # Beam's worker hands the pipeline's options to its value providers when it starts.
    providers = sys.modules.get("apache_beam.options.value_provider")
    return (providers and providers.RuntimeValueProvider.runtime_options) or {}
