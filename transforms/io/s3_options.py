"""A URL's store, set up from Beam's `--s3_*` and `--aws_*` options."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill.stores.objects import Place

_configured: dict[str, Any] = {}


@contextlib.contextmanager
def configured(beam_options: Mapping[str, Any]) -> Iterator[None]:
    """Makes the options count in this process, until the block ends."""
    before = dict(_configured)
    _configured.update(beam_options)
    try:
        yield
    finally:
        _configured.clear()
        _configured.update(before)


def use_in_this_process(beam_options: Mapping[str, Any]) -> None:
    """For a worker whose threads come and go: the options count until others replace them."""
    if _configured != beam_options:
        _configured.clear()
        _configured.update(beam_options)


def place_of(url: str) -> Place:
    scheme = url.partition("://")[0]
    try:
        return Place.of(url, **(_s3_arguments() if scheme == "s3" else {}))
    except ImportError as error:
        remedy = "it needs shardmill's extra s3" if scheme == "s3" else error
        raise OSError(f"{url}: {remedy}") from None
    except ValueError as error:
        raise OSError(f"{url}: {error}") from None


def _s3_arguments() -> dict[str, Any]:
    # On a cluster's worker, Beam hands the pipeline's options to its value providers.
    providers = sys.modules.get("apache_beam.options.value_provider")
    options = _configured or (providers and providers.RuntimeValueProvider.runtime_options) or {}
    given = {k: v for k, v in options.items() if k.startswith(("s3_", "aws_")) and v}
    if not given:
        return {}
    from apache_beam.io.aws.clients.client_options import get_client_kwargs
    from apache_beam.options.pipeline_options import S3Options

    arguments = get_client_kwargs(given, S3Options) | {"api_version": given.get("s3_api_version")}
    return {"client_kwargs": {key: value for key, value in arguments.items() if value is not None}}
