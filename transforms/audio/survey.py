"""Counts the durations and sample rates of a run's clips, and warns of lost or silent sound.

Workers call `observe` for each clip. When all clips are decoded, `warnings` and `histograms` read
the counts of all workers, which they receive as `seen`.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from schemas.errors import counted
from schemas.warnings import DataWarning
from transforms.io.ledger import Ledger
from transforms.io.sources import Source

if TYPE_CHECKING:
    from transforms.audio.clips import Clip

_DURATIONS, _RATES, _TOTALS = "clip durations", "clip sample rates", "clip totals"
# These are the edges, in seconds, between the bins of the histogram of durations.
_EDGES = (0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 300)
_BINS = (
    f"up to {_EDGES[0]} s",
    *(f"{low} to {high} s" for low, high in itertools.pairwise(_EDGES)),
    f"over {_EDGES[-1]} s",
)
# A peak below this level is silence. It is -80 dB, which is above the dither of 16-bit sound.
_SILENCE = 1e-4
# The channels cancel if the peak of their mix is below this share of their own peak.
_CANCELLED = 0.01
# Float samples may overshoot 1 a little. A peak above this level means that they have another unit.
_FAR_BEYOND_FULL_SCALE = 4
# Lossy encoders lengthen a clip a little, so losing this share of a window is not counted as a cut.
_ENCODER_SLACK = 0.05
# The job warns if more than this share of all sound was cut off.
_CUT_SHARE = 0.01


def observe(clip: "Clip", rate: int, source: Source, ledger: Ledger) -> None:
    """Counts one clip in the ledger, and warns if its kept sound is silent or far too loud.

    Args:
        rate: The sample rate of `clip.windows` in Hz, which may differ from the file's own.
    """
    ledger.observe(_DURATIONS, _BINS[bisect.bisect_left(_EDGES, round(clip.seconds, 6))])
    ledger.observe(_RATES, str(clip.rate))
    left_out = clip.seconds - clip.num_samples / rate
    is_cut = left_out > min(0.1, _ENCODER_SLACK * clip.windows.shape[1] / rate)
    # The totals are whole numbers, so that their sums do not depend on the order of the clips.
    totals = {
        "microseconds": round(1e6 * clip.seconds),
        "microseconds cut": round(1e6 * left_out) if is_cut else 0,
        "clips cut": int(is_cut),
        "samples": clip.windows.size,
        "padding": clip.windows.size - clip.num_samples,
        "clips mostly padding": int(2 * clip.num_samples < clip.windows.size),
    }
    for name, count in totals.items():
        ledger.observe(_TOTALS, name, count)
    if clip.channel_peak > _FAR_BEYOND_FULL_SCALE:
        message = (
            f"the sound peaks at {clip.channel_peak:,.6g}, and full scale is 1. Such a clip sets "
            "the range of all spectrograms, and is clipped as a waveform. Scale its samples to "
            "lie between -1 and 1, or remove it."
        )
        ledger.warn(DataWarning("beyond_full_scale", message), source)
    if clip.channel_peak < _SILENCE:
        message = "the sound that is kept is silence. Check how the clip was made, or remove it."
        ledger.warn(DataWarning("silent", message), source)
    elif clip.mono_peak < _CANCELLED * clip.channel_peak:
        message = (
            "the channels cancel when they are mixed to mono. Invert one channel, or keep only "
            "one channel."
        )
        ledger.warn(DataWarning("silent", message), source)


def warnings(seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    """Yields a warning if much sound was cut off, and another if the records are mostly padding."""
    totals = seen.get(_TOTALS, Counter())
    cut, whole = totals["microseconds cut"] / 1e6, totals["microseconds"] / 1e6
    if cut > _CUT_SHARE * whole:
        message = (
            f"{_seconds(cut)} of {_seconds(whole)} were left out, from the end of "
            f"{counted(totals['clips cut'], 'clip')}. Pass --windows to keep all of each clip, or "
            "raise --duration."
        )
        yield DataWarning("cut", message, totals["clips cut"])
    if 2 * totals["padding"] > totals["samples"]:
        count = totals["clips mostly padding"]
        message = (
            f"{totals['padding'] / totals['samples']:.0%} of the records' length is padding, and "
            f"more than half in {counted(count, 'clip')}. Lower --duration, or mask by num_frames."
        )
        yield DataWarning("mostly_padding", message, count)


def histograms(seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
    """Returns the counts of clips by duration and by sample rate, for the summary and report."""
    if _RATES not in seen:
        return {}
    durations, rates = seen[_DURATIONS], seen[_RATES]
    return {
        "durations": {name: durations[name] for name in _BINS if durations[name]},
        "sample rates": {f"{rate} Hz": rates[rate] for rate in sorted(rates, key=int)},
    }


def _seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 100 else f"{value:.3g} s"
