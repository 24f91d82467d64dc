"""Gives a Decoder the operand type of its checkpoint, or says why no type of ours stands for that.

A checkpoint chooses a type module by module. A Decoder has one quantised type, for all its linear layers or
for its experts alone. So the checkpoint's lists of modules are matched against the Decoder's weights, to see
whether one of those two descriptions holds.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.decoder_spec import Decoder, ExpertMlp, GroupedHeads, LatentHeads
from ctaflow.sim.graph.elementwise import GATED
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import ConfigFile
from ctaflow.sim.inputs.models.quantisation import Quantisation, has_quantised_cache, read_quantisation

_NEGLIGIBLE = 0.05
"""The share of the linear layers, by size and by work, that may be timed in another type than their own."""
_PREFIXES = ("model", "language_model.model", "model.language_model")
_RESPELT = {
    "feed_forward|block_sparse_moe|ffn": "mlp",
    "shared_expert": "shared_experts",
    "attention|attn": "self_attn",
}
"""Other names for the parts of a layer, with those that `_modules` uses."""
_ALSO_CALLED = {
    "q_proj": "qkv_proj wq",
    "k_proj": "qkv_proj wk",
    "v_proj": "qkv_proj wv",
    "o_proj": "wo",
    "gate_proj": "gate_up_proj w1",
    "up_proj": "gate_up_proj w3",
    "down_proj": "w2",
}


@dataclass(frozen=True)
class _Module:
    """One projection of one layer. For routed experts it stands for that projection of them all."""

    parent: str
    name: str
    stored: int
    """The number of its weights."""
    used: int
    """The number of its weights by which one token is multiplied."""


def with_operand_type(decoder: Decoder, file: ConfigFile, notes: list[str], *, or_nearest: bool) -> Decoder:
    """Refuses a checkpoint that no Decoder describes, unless the caller takes the nearest with a note."""
    unmodelled = []
    if (found := read_quantisation(file)) is None:
        stored = values.tidy(file.settings.get("dtype") or file.settings.get("torch_dtype"))
        if stored in ("float16", "float32"):
            notes.append(f"Its weights are stored as {stored}, and are timed as BF16.")
    elif found.unmodelled:
        unmodelled.append(found.unmodelled)
    else:
        with file.at():
            only_experts, share = _nearest(decoder, found)
        decoder = replace(decoder, dtype=found.dtype, only_experts_quantised=only_experts)
        where = " for its experts alone" if only_experts else ""
        notes.append(f"Its quantisation ({found.method}) is read as {found.dtype}{where}.")
        if found.dtype == "fp4":
            notes.append(
                "Another dtype also widens its stored weights, which an engine would keep at 4 bits."
            )
        if share > _NEGLIGIBLE:
            unmodelled.append(f"{found.dtype} in only some of its linear layers")
        elif share:
            notes.append(
                f"{share:.1%} of its linear layers' weights are timed in another type than their own."
            )
    if has_quantised_cache(file):
        unmodelled.append("a quantised KV cache")
    if unmodelled and not or_nearest:
        with file.at():
            raise InputError(
                f"this checkpoint has {', and '.join(unmodelled)}, which ctaflow doesn't model. "
                f"To time the same shapes in one type, with a BF16 KV cache, give --dtype {decoder.dtype}"
            )
    notes += (f"The checkpoint has {part}. That is left out of its time and its size." for part in unmodelled)
    return decoder


def _nearest(decoder: Decoder, found: Quantisation) -> tuple[bool, float]:
    """Returns whether the experts alone count as quantised, and the share that this puts in a wrong type."""
    modules = list(_modules(decoder))
    has_experts = any("experts" in module.parent for module in modules)
    # gpt-oss is published with MXFP4 experts, and its config needn't say that the rest is BF16.
    targets = ("experts",) if found.method.lower() == "mxfp4" and has_experts else found.targets
    is_target, is_excluded = _matcher(targets), _matcher(found.excluded)
    quantised = {each for each in modules if (not targets or is_target(each)) and not is_excluded(each)}

    def wrong_share(only_experts: bool) -> float:
        timed_so = {each for each in modules if not only_experts or "experts" in each.parent}
        wrong = timed_so ^ quantised
        return max(
            sum(each.stored for each in wrong) / sum(each.stored for each in modules),
            sum(each.used for each in wrong) / sum(each.used for each in modules),
        )

    share, only_experts = min((wrong_share(choice), choice) for choice in {False, has_experts})
    return only_experts, share


def _modules(decoder: Decoder) -> Iterator[_Module]:
    hidden = decoder.hidden
    for index, layer in enumerate(decoder.layers):
        for name, size in _projections(layer.attention, hidden).items():
            yield _Module(f"layers.{index}.self_attn", name, size, size)
        mlp = layer.mlp
        parts = [("mlp", mlp.width, mlp.width)]
        if isinstance(mlp, ExpertMlp):
            parts = [("mlp.experts.0", mlp.experts * mlp.width, mlp.top_k * mlp.width)]
            parts += [("mlp.shared_experts", mlp.shared_width, mlp.shared_width)]
        for part, stored, used in parts:
            for name in ("up_proj", "down_proj", *["gate_proj"] * (mlp.activation in GATED)):
                yield _Module(f"layers.{index}.{part}", name, stored * hidden, used * hidden)


def _projections(heads: GroupedHeads | LatentHeads, hidden: int) -> dict[str, int]:
    """Returns the number of weights in each of attention's projections, under transformers' names."""
    if isinstance(heads, GroupedHeads):
        queries, keys = (hidden * count * heads.head_dim for count in (heads.heads, heads.kv_heads))
        return {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
    queries, rank = heads.heads * (heads.plain_dim + heads.rope_dim), heads.query_rank
    return {
        **({"q_a_proj": hidden * rank, "q_b_proj": rank * queries} if rank else {"q_proj": hidden * queries}),
        "kv_a_proj_with_mqa": hidden * (heads.kv_rank + heads.rope_dim),
        "kv_b_proj": heads.kv_rank * heads.heads * (heads.plain_dim + heads.value_dim),
        "o_proj": hidden * heads.heads * heads.value_dim,
    }


def _matcher(patterns: tuple[str, ...]) -> Callable[[_Module], bool]:
    """Makes a test for the modules that any of these name: a dotted name, a glob, or `re:` and a regex."""
    plain, compiled = set(), []
    for pattern in patterns:
        for others, ours in _RESPELT.items():
            pattern = re.sub(rf"\b({others})\b", ours, pattern)
        if pattern.startswith("re:"):
            compiled.append(_regex(pattern.removeprefix("re:")))
        elif "*" in pattern:
            compiled += (re.compile(fnmatch.translate(pattern + inside)) for inside in ("", ".*"))
        else:
            plain.add(pattern.removesuffix(".weight").strip("."))

    def matches(module: _Module) -> bool:
        for name in (module.name, *_ALSO_CALLED.get(module.name, "").split()) if patterns else ():
            for path in (f"{prefix}.{module.parent}.{name}" for prefix in _PREFIXES):
                parts = path.split(".")
                runs = (parts[start:stop] for stop in range(len(parts) + 1) for start in range(stop))
                if not plain.isdisjoint(map(".".join, runs)) or any(each.match(path) for each in compiled):
                    return True
        return False

    return matches


def _regex(pattern: str) -> re.Pattern[str]:
    """Compiles a config's regex, unless its repeats could make matching take for ever."""
    is_slow = re.search(r"\)[*+{]", pattern) or any(
        len(re.findall(r"[*+{]", branch)) > 5 for branch in pattern.split("|")
    )
    try:
        if not is_slow:
            return re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        pass
    raise InputError(
        f"the quantisation's pattern {values.shown(pattern)} is invalid, or has too many repeats"
    )
