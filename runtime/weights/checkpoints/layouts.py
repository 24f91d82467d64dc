"""What each family of models calls the tensors of an MLP block, and where its block differs from ours.

Ours is `x + down(activation(up(norm(x))))`. The facts come from the model classes of Hugging Face's
transformers. A family that isn't here is refused, since a tensor's name doesn't say what is done with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class BlockNames:
    """How one family stores an MLP block. Names follow the layer's prefix, and lack `.weight` or `.bias`."""

    up: str
    down: str
    gate: str | None = None
    norms: tuple[str, ...] = ("post_attention_layernorm",)
    """The names that the norm ahead of the MLP can have. The first that the layer stores is taken."""
    epsilon: float = 1e-5
    """The norm's epsilon, if the config gives none."""
    norm_offset: float = 0.0
    """What is added to the norm's stored scale. Gemma stores the scale less one."""
    transposed: bool = False
    """Whether matrices are stored as (inputs, outputs)."""
    differs: str | None = None
    """How the block around the MLP differs from ours, if it does."""


_NORM_AFTER = "applies its norm after the MLP"
_LLAMA = BlockNames(gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj", epsilon=1e-6)
_PHI_3 = replace(_LLAMA, epsilon=1e-5)
_GPT2 = BlockNames(up="mlp.c_fc", down="mlp.c_proj", norms=("ln_2",))
_NEOX = BlockNames(up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h")
_OPT = BlockNames(up="fc1", down="fc2", norms=("final_layer_norm",))
_BERT = BlockNames(up="intermediate.dense", down="output.dense", differs=_NORM_AFTER)
_GEMMA = replace(_LLAMA, norm_offset=1.0)

_MEMBERS: Mapping[str, BlockNames] = {
    """deepseek_v2 deepseek_v3 glm4_moe granite llama ministral mistral mixtral olmoe qwen2 qwen2_moe qwen2_vl
    qwen2_5_vl qwen3 qwen3_moe qwen3_vl seed_oss smollm3 yi""": _LLAMA,
    "ernie4_5 stablelm": replace(_LLAMA, norms=("post_attention_layernorm", "input_layernorm"), epsilon=1e-5),
    "cohere cohere2": replace(_LLAMA, norms=("input_layernorm",), epsilon=1e-5),
    "olmo2 olmo3 exaone4": replace(_LLAMA, differs=_NORM_AFTER),
    "gemma qwen3_next qwen3_5": _GEMMA,
    "gemma2 gemma3": replace(_GEMMA, differs="has a second norm, after the MLP"),
    "phi3 glm": _PHI_3,
    "glm4": replace(_PHI_3, differs="has a second norm, after the MLP"),
    "gpt2": replace(_GPT2, transposed=True),
    "gpt_bigcode gpt_neo": _GPT2,
    "starcoder2": replace(_GPT2, norms=("post_attention_layernorm",)),
    "gptj codegen": BlockNames(up="mlp.fc_in", down="mlp.fc_out", norms=("ln_1",)),
    "gpt_neox bloom": _NEOX,
    "falcon": replace(_NEOX, norms=("ln_mlp", "post_attention_layernorm", "input_layernorm")),
    "phi": BlockNames(up="mlp.fc1", down="mlp.fc2", norms=("input_layernorm",)),
    "mpt": BlockNames(up="ffn.up_proj", down="ffn.down_proj", norms=("norm_2",)),
    "opt whisper xglm": _OPT,
    "bart": replace(_OPT, differs=_NORM_AFTER),
    "bert roberta xlm-roberta": _BERT,
}
LAYOUTS: Mapping[str, BlockNames] = {
    name: layout for names, layout in _MEMBERS.items() for name in names.split()
}
"""The layout of each family, by its `model_type`."""

EXPERT_NAMES = (
    ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
    ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3", "block_sparse_moe.experts.{}.w2"),
)
"""Each way of naming one expert's gate, up and down projections."""

SWITCHES: Mapping[str, tuple[object, str]] = {
    "do_layer_norm_before": (True, _NORM_AFTER),
    "residual_multiplier": (1, "scales the MLP's output"),
    "apply_residual_connection_post_layernorm": (False, "takes its residual after the norm"),
}
"""Config keys that change the block, each with the value that gives our block and what any other does."""

EPSILON_KEYS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
