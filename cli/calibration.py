"""`calibrate` and `validate`: the commands that fit the models to measurements and check them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctaflow.cli import options
from ctaflow.cli.exit_status import FAILED
from ctaflow.cli.options import EngineOption, SystemOptions, Text, option, output_option, refuse, switch
from ctaflow.cli.output import Outputs, RawOption, print_report
from ctaflow.cli.progress import showing_progress
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.collisions import Destination, writing
from ctaflow.sim.inputs.files import as_path, exists, write_atomically
from ctaflow.sim.inputs.profiles import PRESETS

if TYPE_CHECKING:
    from ctaflow.calibrate import Validation

_NODE = "The acceptance test"


def calibrate(
    system: SystemOptions,
    outputs: Outputs,
    measurements: Annotated[
        list[str] | None,
        typer.Argument(
            help="Case tables, nccl-tests logs, raw rows or archives. With none, this machine is measured.",
            show_default=False,
        ),
    ] = None,
    cases: Annotated[list[str] | None, option("FILE", "One more file of measurements.")] = None,
    output: Annotated[
        Text, output_option("FILE.toml", "The profile to write. Default: profile.toml.")
    ] = None,
    raw: RawOption = None,
    presets: Annotated[
        bool, switch("--presets", "Refit the presets, with any rows given, into the folder --output.")
    ] = False,
) -> None:
    """Measure this machine, or read measurements, and fit a profile. --system is the one to start from."""
    from ctaflow import calibrate
    from ctaflow.reports.views.calibration import calibration_report

    files = [*(measurements or []), *(cases or [])]
    if presets:
        refuse("does not go with --presets", system=system.system, set=bool(system.set), raw=raw)
        refuse(
            "does not go with --presets", json=outputs.json, report=outputs.report, figures=outputs.figures
        )
        with showing_progress("Fitting") as progress:
            calibrations = calibrate.rebuild_presets(output, measurements=files, progress=progress)
        for calibration in calibrations:
            print_report(calibration_report(calibration), json=False)
        return
    profile = output or "profile.toml"
    with writing(Destination("the profile", as_path(profile))):
        base = _named(system)
    with showing_progress("Reading" if files else "Measuring") as progress:
        calibration = calibrate.calibrate(files, output=profile, base=base, raw=raw, progress=progress)
    outputs.deliver(calibration_report(calibration))


def validate(
    system: SystemOptions,
    outputs: Outputs,
    table: Annotated[Text, typer.Argument(help="The same as --cases.", show_default=False)] = None,
    cases: Annotated[Text, option("FILE", "A case table with latency_us. Default: the shipped rows.")] = None,
    measure: Annotated[bool, switch("--measure", "Measure the cases on this machine's GPUs.")] = False,
    engine: EngineOption = None,
    tolerance: Annotated[Text, option("SHARE", "The error that still passes, such as 5% or 0.05.")] = None,
    laws: Annotated[bool, switch("--laws", "Predict each measured GPU from its datasheet alone.")] = False,
    node: Annotated[bool, switch("--node", "Test every GPU and link of this machine.", _NODE)] = False,
    devices: Annotated[Text, option("N", "GPUs that must be there. Default: the preset's.", _NODE)] = None,
    seconds: Annotated[Text, option("S", "How long each sustained load lasts.", _NODE)] = None,
    junit: Annotated[Text, option("FILE.xml", "Write the checks as JUnit XML.", _NODE)] = None,
) -> None:
    """Check predictions against measurements, or this machine with --node. Exits 1 past a tolerance."""
    from ctaflow import calibrate

    if table is not None:
        refuse(f"names a second table beside {table}", cases=cases)
        cases = table
    given: dict[str, Any] = {} if tolerance is None else {"tolerance": values.share("--tolerance", tolerance)}
    if laws:
        alone = "does not go with --laws"
        refuse(
            alone,
            cases=cases,
            measure=measure,
            tolerance=tolerance,
            system=system.system,
            set=bool(system.set),
        )
        refuse(alone, node=node, devices=devices, seconds=seconds, junit=junit)
        _validate(outputs, calibrate.validate_laws, engine=options.read_engine(engine))
    elif node:
        refuse("does not go with --node", cases=cases, measure=measure, engine=engine, set=bool(system.set))
        if seconds is not None:
            given["seconds"] = values.number("--seconds", seconds, unit="s")
        _accept_node(system.system, outputs, junit, gpus=options.read_count("--devices", devices), **given)
    else:
        refuse("needs --node", devices=devices, seconds=seconds, junit=junit)
        given |= {"cases": cases, "system": _named(system), "live": measure}
        _validate(outputs, calibrate.validate, engine=options.read_engine(engine), **given)


def _validate(outputs: Outputs, check: Callable[..., "Validation"], **given: Any) -> None:
    from ctaflow.reports.views.validation import validation_report

    with showing_progress("Validating") as progress:
        validation = check(progress=progress, **given)
    outputs.deliver(validation_report(validation))
    if not validation.passed:
        raise typer.Exit(FAILED)


def _accept_node(preset: Text, outputs: Outputs, junit: Text, **given: Any) -> None:
    from ctaflow.calibrate.node import accept_node
    from ctaflow.reports.views.acceptance import acceptance_report

    outputs.reserve("--junit", junit)
    if preset is not None and not exists(preset):
        preset = values.choice("preset", preset, PRESETS)
    with showing_progress("Looking at the node") as progress:
        result = accept_node(preset, progress=progress, **given)
    if junit is not None:
        write_atomically(junit, result.junit_xml())
    outputs.deliver(acceptance_report(result))
    raise typer.Exit(result.exit_status)


def _named(system: SystemOptions) -> System | None:
    """Loads the system that `--system` names, or returns None. These commands have no default system."""
    if system.system is None and system.set:
        raise InputError("--set needs --system here, to say which system it changes")
    return None if system.system is None else system.load()
