"""Rotary settings, in both spellings and with each kind of scaling."""

import math
from collections.abc import Callable

from pathsum.errors import PathsumError
from pathsum.model.config import Config
from pathsum.model.families.design import Dimensions
from pathsum.model.positions import Angles, AnglesByLength, Rotary


def section_of(config: Config) -> Config:
    """The older spelling wins, unless it is empty."""
    if config.get("rope_scaling") == {}:
        return config.section("rope_parameters")
    return config.section("rope_scaling", "rope_parameters")


def everywhere(
    config: Config,
    sizes: Dimensions,
    *,
    base: float = 10000.0,
    fraction: float | None = None,
    section: Config | None = None,
) -> Callable[[int], Rotary]:
    """The same in each layer. `fraction` is the default share of a head that turns, if it may vary."""
    base = config.number("rope_theta", default=base)
    if fraction is not None:
        fraction = config.number("partial_rotary_factor", default=fraction)
    rotary = read(config, section or section_of(config), sizes, base, fraction)
    return lambda layer: rotary


def by_layer_kind(
    config: Config,
    sizes: Dimensions,
    window: Callable[[int], int | None],
    *,
    bases: tuple[float, float],
) -> Callable[[int], Rotary]:
    """One setting for full layers and one for windowed ones. Older configs set only the first."""
    section = config.section("rope_parameters", "rope_scaling")
    full, windowed = section_of(config), Config({})
    if "full_attention" in section.values or "sliding_attention" in section.values:
        full, windowed = section.section("full_attention"), section.section("sliding_attention")
        section.finish()
        if config.get("rope_parameters"):  # An older rope_scaling beside it is laid over it.
            full.values |= config.section("rope_scaling").values
    rotaries = [
        read(config, full, sizes, config.number("rope_theta", default=bases[0])),
        read(config, windowed, sizes, bases[1]),
    ]
    return lambda layer: rotaries[window(layer) is not None]


def frequencies(base: float, turned: int) -> tuple[float, ...]:
    if turned % 2 or not turned:
        raise PathsumError(f"config.json turns {turned} entries of a head, but rotary turns pairs.")
    return tuple(base ** (-2 * n / turned) for n in range(turned // 2))


def original_context(config: Config, section: Config, sizes: Dimensions) -> int:
    """The length that the model was trained on before its positions were scaled."""
    key = "original_max_position_embeddings"
    return config.size(key, default=section.size(key, default=sizes.context))


def read(
    config: Config, section: Config, sizes: Dimensions, base: float, fraction: float | None = None
) -> Rotary:
    kind = section.text("rope_type", "type", default="default")
    if kind == "proportional":
        return _proportional(
            section, frequencies(section.number("rope_theta", default=base), sizes.head_width)
        )
    if fraction is not None:
        fraction = min(section.number("partial_rotary_factor", default=fraction), 1)
    else:
        for place in (config, section):
            place.implied(partial_rotary_factor=1)
            if kind != "default":  # Only scaled tables follow it, and then do not fit the heads.
                place.only("partial_rotary_factor", 1)
    base = section.number("rope_theta", default=base)
    plain = frequencies(base, int(sizes.head_width * (fraction or 1)))
    original = original_context(config, section, sizes)
    table: Angles | AnglesByLength
    # Phi 3's first configs give longrope two other names.
    if kind == "longrope" or (kind in ("su", "yarn") and "short_factor" in section.values):
        table = _longrope(section, plain, original, sizes.context)
    elif kind == "yarn":
        table = _yarn(section, plain, base, original, sizes.context)
    elif kind == "llama3":
        table = Angles(tuple(_llama3(section, f, original) for f in plain))
    elif kind == "linear":
        table = Angles(tuple(f / section.number("factor") for f in plain))
    elif kind in ("default", "dynamic"):
        # Dynamic scaling begins past the context, and longer prompts are refused.
        section.ignore("factor")
        table = Angles(plain)
    else:
        raise section.unsupported("rope_type", kind)
    section.finish()
    return Rotary(table)


def _proportional(section: Config, plain: tuple[float, ...]) -> Rotary:
    """Only the quickest pairs turn. Each entry keeps the partner that it has in a whole turn."""
    turning = int(section.number("partial_rotary_factor", default=1) * len(plain))
    factor = section.number("factor", default=1)
    section.finish()
    return Rotary(Angles(tuple(f / factor * (n < turning) for n, f in enumerate(plain))))


def _llama3(section: Config, frequency: float, original: int) -> float:
    """Slow rotations are slowed further, quick ones are kept, and those between are blended."""
    turns = original * frequency / (2 * math.pi)
    low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
    kept = (turns - low) / (high - low) if low < turns < high else float(turns >= high)
    return frequency * (kept + (1 - kept) / section.number("factor"))


def _yarn(
    section: Config, plain: tuple[float, ...], base: float, original: int, context: int
) -> Angles:
    factor = section.number("factor", default=context / original)
    if base == 1:
        raise section.unsupported("rope_theta", base)
    # The pairs that turn this many times within the original context.
    first, last = (
        len(plain) * math.log(original / (2 * math.pi * section.number(key, default=turns)), base)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if section.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = [min(max((n - first) / (last - first or 0.001), 0), 1) for n in range(len(plain))]
    scaled = tuple(f * (1 - share + share / factor) for f, share in zip(plain, slowed, strict=True))
    return Angles(scaled, _yarn_multiplier(section, factor))


def _yarn_multiplier(section: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above = section.number("mscale", default=0, zero=True)
    below = section.number("mscale_all_dim", default=0, zero=True)
    # Either of the two counts only if both are set.
    default = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return section.number("attention_factor", default=default)


def _longrope(
    section: Config, plain: tuple[float, ...], original: int, context: int
) -> AnglesByLength:
    factor = max(section.number("factor", default=context / original), 1)
    default = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    multiplier = section.number("attention_factor", default=default)
    short, long = (
        tuple(f / by for f, by in zip(plain, section.items(key, len(plain), float), strict=True))
        for key in ("short_factor", "long_factor")
    )
    return AnglesByLength(short, long, multiplier, original)
