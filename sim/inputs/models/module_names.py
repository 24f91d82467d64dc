"""Matches our projections against the names and patterns by which quantisation configs list modules."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values

_PREFIXES = ("model", "language_model", "language_model.model", "model.language_model", "thinker.model")
_RESPELT = {
    "feed_forward|block_sparse_moe|ffn": "mlp",
    "shared_expert": "shared_experts",
    "attention|attn": "self_attn",
}
"""Other names for the parts of a layer, with those that our Graph uses."""
_ALSO_CALLED = {
    "q_proj": "qkv_proj wq",
    "k_proj": "qkv_proj wk",
    "v_proj": "qkv_proj wv",
    "o_proj": "wo",
    "gate_proj": "gate_up_proj w1",
    "up_proj": "gate_up_proj w3",
    "down_proj": "w2",
    "q_gate_proj": "q_proj qkv_proj",
    **{f"in_proj_{part}": "in_proj_qkv in_proj_qkvz" for part in "qkv"},
    "in_proj_z": "in_proj_qkvz",
    **{f"in_proj_{part}": "in_proj_ba" for part in "ba"},
}


def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Makes a test for the modules that any of these name: a dotted name, a glob, or `re:` and a regex.

    The test takes a module's name in our Graph, such as `layers.3.self_attn.o_proj`.
    """
    plain, globs, compiled = set(), list[str](), []
    for pattern in {*patterns, *map(_respelt, patterns)}:
        if pattern.startswith("re:"):
            compiled.append(_regex(pattern.removeprefix("re:")))
        elif "*" in pattern:
            whole = re.sub(r"^layers\.", "model.layers.", pattern)
            globs += (fnmatch.translate(whole + inside) for inside in ("", ".*"))
        else:
            plain.add(pattern.removesuffix(".weight").strip("."))
    compiled += [re.compile("|".join(globs))] if globs else []

    def matches(module: str) -> bool:
        if plain and not plain.isdisjoint(_runs_of_words(module)):
            return True
        return any(each.match(path) for each in compiled for path in _paths(module))

    return matches


def _respelt(pattern: str) -> str:
    for others, ours in _RESPELT.items():
        pattern = re.sub(rf"\b({others})\b", ours, pattern)
    return pattern


@lru_cache(maxsize=2048)
def _paths(module: str) -> tuple[str, ...]:
    """Returns the full names that a checkpoint may give a module. The first routed expert stands for all."""
    parent, _, name = module.rpartition(".")
    parents = (parent, f"{parent}.0") if parent.endswith(".experts") else (parent,)
    names = name, *_ALSO_CALLED.get(name, "").split()
    return tuple(f"{prefix}.{each}.{last}" for prefix in _PREFIXES for each in parents for last in names)


def _runs_of_words(module: str) -> set[str]:
    paths = (path.split(".") for path in _paths(module))
    return {
        ".".join(words[start:stop])
        for words in paths
        for stop in range(len(words) + 1)
        for start in range(stop)
    }


def _regex(pattern: str) -> re.Pattern[str]:
    """Compiles a config's regex, unless its repeats could make matching take for ever."""
    # A group round one digit, such as `([0-9])+`, repeats no more slowly than the digit alone.
    is_slow = re.search(r"\)[*+{]", re.sub(r"\((\\d|\[0-9\])\)", "0", pattern)) or any(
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
