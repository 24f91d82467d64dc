"""Reads one layer's attention from a config: grouped, latent, sparse or linear."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.graph.decoder_spec import DeltaHeads, GroupedHeads, Heads, Indexer, LatentHeads
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.family_spec import Family
from ctaflow.sim.inputs.models.rope import read_rope
from ctaflow.sim.inputs.models.settings import ModelSettings
from ctaflow.sim.inputs.models.unmodelled import MLP_HINT

_LARGEST_HEAD = 4096
_FULL, _LINEAR = "full_attention", "linear_attention"
_SPARSE = ("indexed_attention", "deepseek_sparse_attention")


class HeadsReader:
    def __init__(self, settings: ModelSettings, family: Family) -> None:
        self._file, self._settings, self._family = settings.file, settings, family
        self._rope = cache(partial(read_rope, settings, family))

    def of_layer(self, layer: int) -> Heads:
        layer_type, window = self._layer_type(layer)
        if layer_type == _LINEAR:
            return self._delta()
        return self._latent() if self._family.latent_attention else self._grouped(layer, layer_type, window)

    def _layer_type(self, layer: int) -> tuple[str, int | None]:
        """Returns the layer's type, in the words of `layer_types`, and the size of its window if any."""
        settings, family, windows = self._settings, self._family, self._family.windows
        other, size = _LINEAR if family.linear_attention else "sliding_attention", 0
        if windows and windows.chunked:
            other, size = "chunked_attention", settings.count_or_zero("attention_chunk_size")
        elif windows and settings.flag(windows.switch):
            size = settings.count_or_zero("sliding_window")
        written = settings.of_layer("layer_types", layer)
        if family.has_global_heads and layer + 1 == settings.count("num_hidden_layers"):
            return _FULL, None  # Gemma 4 makes its last layer global, whatever the config says.
        if written is not None and (family.linear_attention or (windows and windows.follow_layer_types)):
            is_other = values.tidy(written) == other
        elif family.linear_attention:
            is_other = family.linear_attention(settings, layer)
        else:
            is_other = bool(windows and size and windows.layers(settings, layer))
        kind = other if is_other else _FULL
        if written is not None and values.tidy(written) not in (
            kind,
            *(_SPARSE if family.has_indexer else ()),
        ):
            with self._file.at("layer_types"):
                raise InputError(
                    f"layer {layer} is {values.shown(written)}, which isn't modelled in this family. "
                    f"{MLP_HINT}"
                )
        return kind, size if size and is_other else None

    def _delta(self) -> DeltaHeads:
        settings = self._settings
        heads, key_heads = settings.count("linear_num_value_heads"), settings.count("linear_num_key_heads")
        if heads % key_heads:
            with self._file.at("linear_num_key_heads"):
                raise InputError(f"{heads} value heads can't share linear_num_key_heads = {key_heads} evenly")
        return DeltaHeads(
            heads=heads,
            key_heads=key_heads,
            key_dim=settings.count("linear_key_head_dim", _LARGEST_HEAD),
            value_dim=settings.count("linear_value_head_dim", _LARGEST_HEAD),
            taps=settings.count("linear_conv_kernel_dim", _LARGEST_HEAD),
        )

    def _latent(self) -> LatentHeads:
        settings, has_indexer = self._settings, self._family.has_indexer
        rope_dim = settings.count("qk_rope_head_dim", _LARGEST_HEAD)
        has_query_rank = has_indexer or settings.count_or_zero("q_lora_rank")
        return LatentHeads(
            heads=settings.count("num_attention_heads"),
            query_rank=settings.width("q_lora_rank") if has_query_rank else None,
            kv_rank=settings.width("kv_lora_rank"),
            plain_dim=settings.count("qk_nope_head_dim", _LARGEST_HEAD),
            rope_dim=rope_dim,
            value_dim=settings.count("v_head_dim", _LARGEST_HEAD),
            rope=self._rope(rope_dim, _FULL),
            indexer=self._indexer() if has_indexer else None,
        )

    def _indexer(self) -> Indexer:
        count = self._settings.count
        return Indexer(
            heads=count("index_n_heads"),
            head_dim=count("index_head_dim", _LARGEST_HEAD),
            top_k=count("index_topk"),
        )

    def _grouped(self, layer: int, layer_type: str, window: int | None) -> GroupedHeads:
        settings, family = self._settings, self._family
        heads = settings.count("num_attention_heads")
        kv_heads = settings.count_or_zero("num_key_value_heads") or heads
        head_dim = settings.count_or_zero("head_dim") or settings.width("hidden_size") // heads
        keys_are_values = (
            layer_type == _FULL and family.has_global_heads and settings.flag("attention_k_eq_v")
        )
        if family.has_global_heads:
            own = self._own_sizes(layer, layer_type, keys_are_values)
            kv_heads, head_dim = own.get("num_key_value_heads") or kv_heads, own.get("head_dim") or head_dim
        with self._file.at("num_attention_heads"):
            if heads % kv_heads:
                raise InputError(
                    f"{heads} attention heads can't share num_key_value_heads = {kv_heads} evenly"
                )
            check_count("a head's size", head_dim, _LARGEST_HEAD)
        has_rope = family.has_rope(settings, layer)
        return GroupedHeads(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=self._rope(head_dim, layer_type) if has_rope else None,
            scale=family.scale(settings) if family.scale else head_dim**-0.5,
            qkv_bias=settings.flag(family.qkv_bias),
            output_bias=settings.flag(family.output_bias),
            head_norm=has_rope and settings.flag(family.head_norm),
            joint_norm=settings.flag(family.joint_norm),
            value_norm=family.has_global_heads,
            keys_are_values=keys_are_values,
            output_gate=settings.flag(family.output_gate),
            window=window,
            chunked=bool(window and family.windows and family.windows.chunked),
        )

    def _own_sizes(self, layer: int, layer_type: str, keys_are_values: bool) -> Mapping[str, int]:
        """Returns the sizes in which a layer of Gemma 4 departs from the config's.

        Publishers state them once for the global layers. transformers saves them again layer by layer.
        """
        settings = self._settings
        if "per_layer_config" not in self._file.settings:
            if layer_type != _FULL:
                return {}
            kv_heads = settings.count_or_zero("num_global_key_value_heads") * keys_are_values
            return {"head_dim": settings.count_or_zero("global_head_dim"), "num_key_value_heads": kv_heads}
        with self._file.at("per_layer_config"):
            table: Any = settings.get("per_layer_config") or {}
            if not (isinstance(table, dict) and all(isinstance(each, dict) for each in table.values())):
                raise InputError("per_layer_config must map the numbers of layers to tables")
            own: dict[str, Any] = next(
                (sizes for key, sizes in table.items() if values.integer("a layer", key) == layer), {}
            )
            if strange := own.keys() - {"head_dim", "num_key_value_heads"}:
                raise InputError(f"layers that differ in {min(strange)[:60]} aren't modelled. {MLP_HINT}")
            return {key: values.count(key, size) for key, size in own.items()}
