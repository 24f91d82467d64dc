"""Reads a model's MLP block or its whole decoder from its config, and never runs the model's code.

A config states sizes, but leaves the architecture to the code of its family. `families.py` records what that
code does, and `settings.py` reads a config with its family's defaults. `mlp.py` reads the MLPs for every
scope: `block.py` takes one of them, and `decoder.py` puts attention beside each. A wrong shape would give a
plausible but wrong time, so whatever is assumed gets a note, and whatever isn't modelled is refused.
"""

import os
from dataclasses import replace
from typing import get_args

from ctaflow.sim.errors import InputError, check_choice
from ctaflow.sim.graph.elementwise import ActivationKind
from ctaflow.sim.graph.precision import KvDtype
from ctaflow.sim.graph.tensors import Dtype
from ctaflow.sim.graph.workload import Scope, Workload
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.models.block import read_block
from ctaflow.sim.inputs.models.config import read_config
from ctaflow.sim.inputs.models.decoder import read_decoder
from ctaflow.sim.inputs.models.own_formats import translated

__all__ = ["load_model", "read_decoder"]


def load_model(
    path_or_name: PathLike,
    tokens: int = Workload.tokens,
    *,
    activation: ActivationKind | None = None,
    scope: Scope = "mlp",
    dtype: Dtype | None = None,
    kv_dtype: KvDtype | None = None,
) -> Workload:
    """Returns the Workload for a `config.json`, its folder, the name of a shipped config or a hub name.

    The `scope` is one `mlp` block with its norm and residual, one whole `layer`, or the prefill of the whole
    `model`. `activation` replaces an MLP block's own. `dtype` and `kv_dtype` replace the types
    that the checkpoint gives its linear layers and its KV cache. The workload's notes say what was read.
    """
    check_choice("scope", scope, get_args(Scope))
    name = os.fspath(path_or_name)
    if scope == "mlp":
        block = read_block(translated(read_config(name)), activation)
        return replace(block, tokens=tokens, model=name, dtype=dtype or block.dtype)
    if activation is not None:
        raise InputError(f"under the scope {scope}, the activation is the model's own")
    chosen = [setting for setting, value in (("dtype", dtype), ("kv_dtype", kv_dtype)) if value]
    decoder, notes = read_decoder(name, chosen=chosen)
    mlp = decoder.layers[-1].mlp
    return Workload(
        tokens,
        (decoder.hidden, mlp.width, decoder.hidden),
        mlp.activation,
        bias=mlp.bias,
        norm="rms",
        residual=True,
        blocks=len(decoder.layers) if scope == "model" else 1,
        dtype=dtype or decoder.dtype,
        kv_dtype=kv_dtype or decoder.kv_dtype,
        published_dtype=decoder.dtype,
        model=name,
        config_notes=notes,
        scope=scope,
        decoder=decoder,
    )
