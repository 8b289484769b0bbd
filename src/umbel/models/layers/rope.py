"""RoPE frequencies. Each step rounds to fp32 where transformers does, since position × error grows with depth."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Context, Decimal
from functools import lru_cache
from typing import TypeAlias

from umbel.errors import ModelError, UnsupportedError
from umbel.ops.interface import Rope
from umbel.weights.config import Config

Periods: TypeAlias = tuple[float, ...]  # for each pair of channels, the tokens in which it turns by one radian
Scaling: TypeAlias = Callable[[Config, Periods], Rope]

EXACT = Context(prec=25)  # libm's pow and log differ between machines
TIME, ROW, COLUMN = range(3)  # the axes of a position


def rope_settings(config: Config) -> Config:
    """Returns the object that holds RoPE's settings, under its old or new name."""
    return Config(config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {}))


def rope_type(settings: Config) -> str:
    return settings.get("rope_type", str, settings.get("type", str, "default"))


def read_rope(
    config: Config, head_dim: int, partial: bool = False, scalings: Mapping[str, Scaling] | None = None
) -> Rope:
    """Reads RoPE's settings. A `partial` family may turn only a head's first channels.

    `scalings` are the types of RoPE that the family takes, if not the usual ones.
    """
    nested = rope_settings(config)
    scaling = nested.choose("rope_type", scalings or SCALINGS, default=rope_type(nested))
    context = config.size("max_position_embeddings")
    settings = config.replace(**nested.values).with_defaults(original_max_position_embeddings=context)

    share = settings.get("partial_rotary_factor", float, 1.0)
    if share != 1 and not partial:
        raise UnsupportedError(f"partial_rotary_factor {share} is not supported for this model_type")
    channels = int(head_dim * share)
    theta = settings.get("rope_theta", float, 10_000.0)
    has_whole_pairs = channels % 2 == 0 and 0 < channels <= head_dim
    if not has_whole_pairs or not 1 < theta < 1e30 or settings.get("factor", float, 1.0) <= 0:
        raise ModelError(f"config.json: RoPE cannot turn {channels} channels with rope_theta {theta} and its factor")
    rope = scaling(settings.replace(rope_theta=theta), _periods(theta, channels))
    return replace(rope, axes=_interleaved_axes(settings, pairs=channels // 2))


def proportional_rope(config: Config, head_dim: int) -> Rope:
    """Reads a RoPE that spans the whole head, but in which all pairs stand still except the fastest few."""
    settings = rope_settings(config)
    share = settings.get("partial_rotary_factor", float, 1.0)
    if not 0 < share <= 1:
        raise ModelError(f"config.json: 'partial_rotary_factor' must be above 0 and at most 1, not {share}")
    linear = settings.with_defaults(factor=1.0).replace(rope_type="linear", partial_rotary_factor=1.0)
    whole = read_rope(config.replace(rope_scaling=linear.values), head_dim).frequencies
    turning = int(share * head_dim // 2)
    return Rope(whole[:turning] + (0.0,) * (len(whole) - turning))


def axial_rope(theta: float, head_dim: int) -> Rope:
    """Returns a vision tower's RoPE, in which half of the pairs follow a patch's row and half its column."""
    half = _frequencies(_periods(theta, head_dim // 2))
    return Rope(half + half, axes=(ROW,) * len(half) + (COLUMN,) * len(half))


def _interleaved_axes(settings: Config, pairs: int) -> tuple[int, ...]:
    """Deals the pairs out to the three axes in turn. Once an axis has its `mrope_section`, its pairs follow time."""
    sections = settings.get("mrope_section", list, [0, 0, 0])
    if len(sections) != 3 or not all(isinstance(section, int) for section in sections):
        raise ModelError(f"config.json: 'mrope_section' must be three whole numbers, not {sections}")
    axes = []
    for pair in range(pairs):
        turn, axis = divmod(pair, 3)
        axes.append(axis if turn < sections[axis] else TIME)
    return tuple(axes)


def _fp32(x: float) -> float:
    return float(struct.unpack("f", struct.pack("f", x))[0])


def _log(x: float) -> float:
    return float(EXACT.ln(Decimal(x)))


def _within_0_and_1(x: float) -> float:
    return min(1.0, max(0.0, x))


@lru_cache(maxsize=16)
def _periods(theta: float, channels: int) -> Periods:
    """Returns theta ** (2 · pair / channels) for each pair."""
    log_theta = EXACT.ln(Decimal(_fp32(theta)))
    exponents = [Decimal(_fp32(channel / channels)) for channel in range(0, channels, 2)]
    return tuple(_fp32(float(EXACT.exp(EXACT.multiply(log_theta, exponent)))) for exponent in exponents)


def _frequencies(periods: Periods) -> tuple[float, ...]:
    return tuple(_fp32(1 / period) for period in periods)


def _default(settings: Config, periods: Periods) -> Rope:
    return Rope(_frequencies(periods))


def _linear(settings: Config, periods: Periods) -> Rope:
    """Slows every pair by `factor`."""
    factor = _fp32(settings.get("factor", float))
    return Rope(tuple(_fp32(frequency / factor) for frequency in _frequencies(periods)))


def _llama3(settings: Config, periods: Periods) -> Rope:
    """Slows the pairs that turn few times within the trained context, keeps the fast ones, and blends between."""
    factor = settings.get("factor", float)
    low = settings.get("low_freq_factor", float)
    high = settings.get("high_freq_factor", float)
    trained_context = settings.size("original_max_position_embeddings")

    def scaled(frequency: float) -> float:
        turns = trained_context * frequency / math.tau
        kept = _within_0_and_1((turns - low) / ((high - low) or 1e-9))
        return _fp32(frequency * (kept + (1 - kept) / factor))

    return Rope(tuple(map(scaled, _frequencies(periods))))


def _yarn(settings: Config, periods: Periods) -> Rope:
    """Slows the slow pairs by `factor`, along a ramp, and scales q and k to make up for the longer context."""
    trained_context = settings.size("original_max_position_embeddings")
    factor = settings.get("factor", float, settings.size("max_position_embeddings") / trained_context)
    first, last = _yarn_ramp(settings, len(periods), trained_context)
    frequencies = []
    for pair, period in enumerate(periods):
        slowed = _within_0_and_1((pair - first) / ((last - first) or 0.001))
        frequencies.append(_fp32(slowed / _fp32(factor * period) + (1 - slowed) / period))
    return Rope(tuple(frequencies), scale=settings.get("attention_factor", float, _yarn_scale(settings, factor)))


def _yarn_ramp(settings: Config, pairs: int, trained_context: int) -> tuple[float, float]:
    """Returns the pair at which slowing starts, and the pair at which it is complete."""

    def pair_that_makes(turns: float) -> float:
        return pairs * _log(trained_context / (turns * math.tau)) / _log(settings.get("rope_theta", float))

    first = pair_that_makes(settings.get("beta_fast", float, 0.0) or 32)
    last = pair_that_makes(settings.get("beta_slow", float, 0.0) or 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, 2 * pairs - 1)


def _yarn_scale(settings: Config, factor: float) -> float:
    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * _log(max(factor, 1.0))

    mscale = settings.get("mscale", float, 0.0)
    mscale_all_dim = settings.get("mscale_all_dim", float, 0.0)
    if mscale and mscale_all_dim:
        return magnitude(mscale) / magnitude(mscale_all_dim)
    return magnitude(1)


def short_longrope(settings: Config, periods: Periods) -> Rope:
    """Returns LongRoPE as it is within the trained context. The family must refuse longer paths.

    Beyond that context every token takes other frequencies, so a long branch would change its prefix.
    """
    slowings = settings.get("short_factor", list)
    if len(slowings) != len(periods) or not all(isinstance(by, int | float) and 0 < by < 1e6 for by in slowings):
        raise ModelError(f"config.json: 'short_factor' must be {len(periods)} positive numbers")
    trained_context = settings.size("original_max_position_embeddings")
    factor = settings.get("factor", float, settings.size("max_position_embeddings") / trained_context)
    scale = math.sqrt(1 + _log(max(factor, 1.0)) / _log(max(trained_context, 2)))
    slowed = tuple(_fp32(_fp32(by) * period) for by, period in zip(slowings, periods, strict=True))
    return Rope(_frequencies(slowed), scale=settings.get("attention_factor", float, scale))


SCALINGS: dict[str, Scaling] = {
    "default": _default,
    "dynamic": _default,  # it differs only beyond max_position_embeddings, and longer paths are refused
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
