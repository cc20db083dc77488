import numpy as np
import pytest
import soxr

from schemas.errors import BadRecord
from transforms.audio.mixdown import Mixdown

RATE = 16_000


def noise(length, seed):
    return np.random.default_rng(seed).uniform(-1, 1, length).astype(np.float32)


def mixed(blocks, rate):
    mixdown = Mixdown(RATE, None)
    for block in blocks:
        mixdown.add(block[:, None], rate)
    return mixdown


def streamed(sound, rate):
    return soxr.ResampleStream(rate, RATE, 1, quality="HQ").resample_chunk(sound, last=True)


@pytest.mark.parametrize("rate", [1000, 8000, 11_025, 16_001, 22_050, 44_100, 48_000, 192_000])
def test_clips_resampled_together_have_the_bits_that_each_has_alone(rate):
    lengths = [30_000, 13, 30_000, 50_001, 13, 30_000]
    clips = [(noise(length, seed), rate) for seed, length in enumerate(lengths)]
    clips.append((noise(30_000, 9), 32_000))
    mixdowns = [mixed([sound], own_rate) for sound, own_rate in clips]
    Mixdown.resample_together(mixdowns)
    for mixdown, (sound, own_rate) in zip(mixdowns, clips, strict=True):
        assert mixdown.waveform().tobytes() == streamed(sound, own_rate).tobytes()


def test_clips_of_one_length_share_a_resampler(monkeypatch):
    monkeypatch.setattr(soxr, "ResampleStream", None)
    mixdowns = [mixed([noise(22_050, seed)], 22_050) for seed in range(3)]
    Mixdown.resample_together(mixdowns)
    assert [len(mixdown.waveform()) for mixdown in mixdowns] == [RATE] * 3


def test_a_clip_of_several_blocks_or_at_the_right_rate_is_not_disturbed():
    sound = noise(9000, 0)
    in_blocks, at_rate = mixed(np.split(sound, 3), 22_050), mixed([sound], RATE)
    Mixdown.resample_together([in_blocks, at_rate])
    assert in_blocks.waveform().tobytes() == streamed(sound, 22_050).tobytes()
    assert at_rate.waveform().tobytes() == sound.tobytes()


def test_a_clip_that_resampling_leaves_nothing_of_is_one_silent_sample():
    mixdowns = [mixed([noise(1, seed)], 96_000) for seed in range(2)]
    Mixdown.resample_together(mixdowns)
    assert [mixdown.waveform().tolist() for mixdown in mixdowns] == [[0], [0]]


def test_joined_empty_recordings_of_two_rates_are_an_empty_clip():
    mixdown = Mixdown(RATE, None)
    for rate in (22_050, 44_100):
        assert mixdown.frames_wanted(rate, 1)
    with pytest.raises(BadRecord, match="holds no samples"):
        mixdown.waveform()
