"""A case in words and as data."""

from collections.abc import Iterable
from dataclasses import asdict

from ctaflow.reports import words
from ctaflow.reports.blocks import Facts, Paragraph, Section
from ctaflow.reports.views.system import changes
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing

_IO_MEANINGS = {
    "native": "input and output lie wherever suits each strategy",
    "replicated": "every device starts with the input and ends with the output",
    "sharded": "input and output are spread over the devices by rows",
    "first": "input and output lie on the first device",
}


def case_section(case: Case) -> Section:
    """What was asked, with the shapes as they were read."""
    facts = {
        "Model": _describe_model(case.workload),
        "Workload": describe_workload(case.workload),
        "Scope": scope_hint(case.workload),
        "System": f"{case.system.name}, {describe_devices(case)}",
        "Changed": assignments(changes(case.system).items()),
        "Input and output": f"{case.io_in_effect}: {_IO_MEANINGS[case.io_in_effect]}",
        "Timing": _describe_timing(case.timing),
    }
    return Section("", [Facts.nonempty(facts)])


def notes_section(case: Case, *notes: str) -> Section:
    """The notes of the workload and the system, and then `notes`, each once."""
    unique = dict.fromkeys((*case.workload.notes, *case.system.notes, *notes))
    return Section("Notes", [Paragraph(note) for note in unique])


def scope_hint(workload: Workload) -> str:
    """For one who names a model and gets only its MLP."""
    if workload.model is None or workload.scope != "mlp":
        return ""
    return "The MLP alone. For a whole decoder's time to first token, use --scope model."


def _describe_model(workload: Workload) -> str:
    if workload.scope != "model":
        return workload.model or ""
    graph = workload.graph
    sizes = f"{graph.parameters / 1e9:,.2f} billion parameters, {graph.cache_bytes_per_token / 1e3:,.0f} kB"
    state = f", {graph.state_bytes_per_request / 1e6:,.0f} MB of state a request"
    sizes += f" of KV cache a token{state if graph.state_bytes_per_request else ''}"
    return ": ".join(filter(None, (workload.model, sizes)))


def describe_tokens(workload: Workload) -> str:
    """Returns a text such as "4 requests of 8,192 tokens (6,000 cached)"."""
    requests = f"{workload.requests:,} requests of " * (workload.requests > 1)
    return (
        requests
        + words.counted(workload.tokens, "token")
        + f" ({workload.cached:,} cached)" * bool(workload.cached)
    )


def describe_workload(workload: Workload) -> str:
    if workload.decoder:
        layers, tokens = words.counted(workload.blocks, "layer"), describe_tokens(workload)
        if workload.blocks != len(workload.decoder.layers):
            layers += f" of the model's {len(workload.decoder.layers)}"
        what = "prefill of " * (workload.scope == "model") + f"{tokens} through {layers}"
        what += f", {workload.routing} routing" * workload.has_experts
        types = workload.dtype.upper() + " with an FP8 KV cache" * (workload.kv_dtype == "fp8")
        return f"{what}, {types}, {workload.flop / 1e12:,.2f} TFLOP"
    parts = [
        describe_tokens(workload),
        f"dims {'-'.join(map(str, workload.dims))}",
        "no activation" if workload.activation == "none" else workload.activation,
        "bias" if workload.bias else "",
        f"{workload.norm} norm" if workload.norm != "none" else "",
        "residual" if workload.residual else "",
        f"{workload.blocks} blocks" if workload.blocks > 1 else "",
        *(f"kernel {kernel.name}" for kernel in workload.kernels),
        workload.dtype.upper(),
    ]
    return ", ".join(part for part in parts if part)


def describe_devices(case: Case) -> str:
    if case.as_device is not None:
        return f"device {case.as_device}'s share of {case.devices} GPUs, alone on one and with no link"
    if case.sms is None:
        return words.counted(case.devices, "GPU")
    return f"{case.devices} x {case.sms} SMs of one GPU"


def describe_settings(settings: Settings) -> str:
    return assignments(settings_data(settings).items())


def assignments(pairs: Iterable[tuple[str, object]]) -> str:
    """Such as "band=2, release=row"."""
    return ", ".join(f"{name}={words.value(item)}" for name, item in pairs)


def _describe_timing(timing: Timing) -> str:
    repeats = f" ({words.counted(timing.repeats, 'run')})" if timing.repeats else ""
    if timing.launch == "served":
        return f"{timing.duty}{repeats}, served: with an engine's own time for the request"
    each = f" of {timing.launch_us:g} µs" if timing.launch_us is not None else ""
    return f"{timing.duty}{repeats}, {timing.launch} launches{each}"


def settings_data(settings: Settings) -> dict[str, object]:
    """The settings that a strategy uses, spelt as in a case table."""
    given = settings.given().items()
    return {name: str(item) if name.endswith("tile") else item for name, item in given if name != "strategy"}


def _decoder_data(workload: Workload) -> dict[str, object]:
    graph = workload.graph
    return {
        "parameters": graph.parameters,
        "flop": workload.flop,
        "weight_bytes": graph.weight_bytes,
        "kv_dtype": workload.kv_dtype,
        "kv_bytes_per_token": graph.cache_bytes_per_token,
        "state_bytes_per_request": graph.state_bytes_per_request,
        **({"routing": workload.routing} if workload.has_experts else {}),
    }


def case_data(case: Case) -> dict[str, object]:
    """For JSON: all of a case but its settings, which differ from one result to the next."""
    workload = case.workload
    return {
        "workload": {
            "model": workload.model,
            "scope": workload.scope,
            "tokens": workload.tokens,
            "cached": workload.cached,
            "requests": workload.requests,
            "dims": list(workload.dims),
            "activation": workload.activation,
            "bias": workload.bias,
            "norm": workload.norm,
            "residual": workload.residual,
            "blocks": workload.blocks,
            "dtype": workload.dtype,
            **(_decoder_data(workload) if workload.decoder else {}),
            "notes": [*workload.notes, *filter(None, [scope_hint(workload)])],
        },
        "system": case.system.name,
        "overrides": changes(case.system),
        "devices": case.devices,
        "sms": case.sms,
        "as_device": case.as_device,
        "io": case.io_in_effect,
        "timing": asdict(case.timing),
    }
