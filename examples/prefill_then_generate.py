"""ctaflow does a prompt's prefill as a pipeline, and transformers goes on generating from its KV cache.

Run `python examples/prefill_then_generate.py FOLDER "A prompt"` on a Hopper or Blackwell GPU, with PyTorch
and transformers installed. FOLDER holds a model such as Qwen/Qwen3-0.6B, as `hf download` leaves it.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ctaflow import runtime
from ctaflow.sim import Case, Settings, load_model, load_system


def generate(folder: str, ids: torch.Tensor, new_tokens: int) -> torch.Tensor:
    """`ids` has the shape (1, tokens). Four partitions of one GPU stand in for four GPUs."""
    workload = load_model(folder, ids.shape[1], scope="model")
    case = Case(
        workload, load_system(runtime.detect_preset()), devices=4, sms=32, settings=Settings("pipeline")
    )
    prefill = runtime.prepare_model(case, folder)(ids)

    decoder = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    cache = DynamicCache(config=decoder.config)
    for layer, (keys, values) in enumerate(zip(prefill.keys, prefill.values, strict=True)):
        cache.update(keys[None], values[None], layer)
    so_far = torch.cat([ids.cuda(), prefill.logits.argmax().view(1, 1)], dim=1)
    return decoder.generate(
        so_far,
        attention_mask=torch.ones_like(so_far),
        past_key_values=cache,
        max_new_tokens=new_tokens - 1,
        do_sample=False,
    )


if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    print(tokenizer.decode(generate(folder, tokenizer(prompt, return_tensors="pt")["input_ids"], 40)[0]))
