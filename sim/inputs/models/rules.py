"""The rules by which families work out what their configs don't state outright.

A width rule gives the MLP's inner width from the hidden size. A layer rule says whether a layer has some
part, such as experts or a sliding window. Each rule follows the family's own code.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.settings import ModelSettings, Switch, usable_width

Config: TypeAlias = Mapping[str, Any]
WidthRule: TypeAlias = Callable[[ModelSettings, int], int]
LayerRule: TypeAlias = Callable[[ModelSettings, int], bool]


def mentions(key: str, word: str) -> Switch:
    return lambda settings: word in values.tidy(settings.get(key))


def unless_false(key: str) -> Switch:
    return lambda settings: settings.get(key) is None or settings.flag(key)


def stated(
    key: str = "intermediate_size", *, otherwise: Callable[[Config, int], int] | None = None
) -> WidthRule:
    """Makes the rule that reads `key`, or else `intermediate_size`, or else applies a formula."""

    def rule(settings: ModelSettings, hidden: int) -> int:
        if isinstance(blocks := settings.get("block_configs"), list):
            with settings.file.at("block_configs"):
                if widths := _widths_of_blocks(blocks, hidden):
                    return usable_width("block_configs", settings.commonest("The inner width", widths))
        given = _inner_key(settings, key)
        if otherwise is None or settings.get(given) is not None:
            return settings.width(given)
        with settings.file.at():
            width = usable_width("the family's rule", otherwise(settings.file.settings, hidden))
        settings.notes.append(f"The config gives no inner width, so the family's rule makes it {width}.")
        return width

    return rule


def halved(key: str = "intermediate_size") -> WidthRule:
    """Makes the rule for a family whose config counts the gate and the up projection together."""

    def rule(settings: ModelSettings, hidden: int) -> int:
        settings.notes.append("This family's config counts gate and up together, so its width is halved.")
        return settings.width(_inner_key(settings, key), lambda stored: stored // 2)

    return rule


def lfm_width(settings: ModelSettings, hidden: int) -> int:
    """LFM2 states the width that a plain MLP would have, and applies Llama's rounding to it."""
    key, config = _inner_key(settings, "block_ff_dim"), settings.file.settings
    if not config.get("block_auto_adjust_ff_dim", True):
        return settings.width(key)
    step = config.get("block_multiple_of", 256)
    return settings.width(
        key, lambda plain: two_thirds(plain, ratio(config, "block_ffn_dim_multiplier"), step)
    )


def _inner_key(settings: ModelSettings, key: str) -> str:
    return "intermediate_size" if settings.get(key) is None else key


def _widths_of_blocks(blocks: list[Any], hidden: int) -> list[object]:
    """Reads the `block_configs` of a model found by architecture search, less the blocks with no MLP."""
    mlps = [block.get("ffn") for block in blocks if isinstance(block, dict)]
    return [
        mlp.get("intermediate_size") or two_thirds(int(ratio(mlp, "ffn_mult") * hidden), 1, 256)
        for mlp in mlps
        if isinstance(mlp, dict)
        and (mlp.get("intermediate_size") or mlp.get("ffn_mult"))
        and not (mlp.get("no_op") or mlp.get("replace_with_linear"))
    ]


def ratio(config: Config, key: str, default: float = 1) -> float:
    value = default if config.get(key) is None else values.number(key, config[key])
    if not 0 < value <= 1024:
        raise InputError(f"{key} must be a positive ratio of at most 1024, not {value:g}")
    return value


def times(key: str = "", default: float = 4) -> Callable[[Config, int], int]:
    """Makes the formula that multiplies the hidden size by the ratio under `key`."""
    return lambda config, hidden: int(hidden * ratio(config, key, default))


def two_thirds(plain: int, multiplier: float, step: object) -> int:
    """Llama's formula, which gives a gated MLP about as many weights as a plain one of this width."""
    return _rounded_up(multiplier * (2 * plain // 3), step)


def lumina_width(config: Config, hidden: int) -> int:
    return _rounded_up(4 * hidden * ratio(config, "ffn_dim_multiplier"), config.get("multiple_of", 256))


def dino_width(config: Config, hidden: int) -> int:
    return two_thirds(times("mlp_ratio")(config, hidden), 1, 8)


def _rounded_up(width: float, step: object) -> int:
    step = values.count("the multiple of the inner width", step)
    return int(ceil_div(int(width), step) * step)


def always(settings: ModelSettings, layer: int) -> bool:
    return True


def even(settings: ModelSettings, layer: int) -> bool:
    return layer % 2 == 0


def ends_a_period(settings: ModelSettings, layer: int, key: str) -> bool:
    return (layer + 1) % settings.count(key) == 0


def has_rope(settings: ModelSettings, layer: int) -> bool:
    """Despite its name, `no_rope_layers` holds a 1 for each layer that has RoPE."""
    if (listed := settings.of_layer("no_rope_layers", layer)) is not None:
        return values.flag("no_rope_layers", listed)
    return not ends_a_period(settings, layer, "no_rope_layer_interval")


def past_max_window_layers(settings: ModelSettings, layer: int) -> bool:
    return layer >= settings.count_or_zero("max_window_layers")


def qwen_experts(settings: ModelSettings, layer: int) -> bool:
    is_listed_as_dense = settings.lists("mlp_only_layers", layer)
    return ends_a_period(settings, layer, "decoder_sparse_step") and not is_listed_as_dense


def deepseek_experts(settings: ModelSettings, layer: int) -> bool:
    """DeepSeek's own code reads `moe_layer_freq`, which transformers takes to be 1."""
    period = settings.count_or_zero("moe_layer_freq") or 1
    return layer >= settings.count_or_zero("first_k_dense_replace") and layer % period == 0


def listed_experts(otherwise: LayerRule) -> LayerRule:
    """Makes the rule that follows `mlp_layer_types` if the config has that list."""

    def rule(settings: ModelSettings, layer: int) -> bool:
        if (listed := settings.of_layer("mlp_layer_types", layer)) is None:
            return otherwise(settings, layer)
        return values.choice("MLP", listed, ("dense", "sparse")) == "sparse"

    return rule


def past_the_first(settings: ModelSettings, layer: int) -> bool:
    return layer > 0


def llama4_experts(settings: ModelSettings, layer: int) -> bool:
    if settings.get("moe_layers") is not None:
        return settings.lists("moe_layers", layer)
    return ends_a_period(settings, layer, "interleave_moe_layer_step")


def ernie_experts(settings: ModelSettings, layer: int) -> bool:
    first, end = settings.count_or_zero("moe_layer_start_index"), "moe_layer_end_index"
    last = layer if settings.get(end) == -1 else settings.count_or_zero(end)
    return first <= layer <= last and ends_a_period(settings, layer, "moe_layer_interval")
