"""Work out a GPT's size, FLOPs, memory, days and cost, or the speed that a deadline needs."""

import argparse
import json
import math
from dataclasses import fields, replace
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import known_cards
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.planning.models import NAMED, RECOMPUTE, Job, Model
from pytest_hwbench.planning.plan import Plan, as_json, as_text, named_device, with_predicted_speed
from pytest_hwbench.planning.prediction import predict_count

_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_WITH_COUNTS = (
    *("counts", "case", "json", "gpus", "tokens", "samples", "steps"),
    *("price", "tflops", "results", "days"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(group: argparse._ArgumentGroup, flag: str, text: str, default: int | None) -> None:
        group.add_argument(
            flag, type=checked(values.count), default=default, metavar="N", help=text
        )

    amount, rate = checked(_amount), checked(_positive)
    model = parser.add_argument_group("model", "Dimensions replace those of a named model.")
    model.add_argument("model", nargs="?", metavar="MODEL", help=", ".join(NAMED))
    count(model, "--layers", "transformer blocks", None)
    count(model, "--hidden", "their width", None)
    count(model, "--heads", "attention heads", None)
    count(model, "--seq-length", f"tokens in a sample (default: {Shape.seq_length})", None)
    count(model, "--vocab", f"default: {Shape.vocab}", None)
    model.add_argument("--parameters", type=amount, metavar="N", help="in place of a shape: 7.5B")

    model.add_argument(
        "--counts", type=Path, metavar="FILE", help="from --hw-count: any model, with no formula"
    )

    data = parser.add_argument_group("data", "Amounts can be written as 300e9 or 300B.")
    length = data.add_mutually_exclusive_group()
    length.add_argument("--tokens", type=amount, metavar="N")
    length.add_argument("--samples", type=amount, metavar="N")
    length.add_argument("--steps", type=amount, metavar="N", help="needs --global-batch")
    count(data, "--global-batch", "samples in an optimizer step", None)
    count(data, "--micro-batch", "samples in a rank's forward pass (default: 1)", 1)

    layout = parser.add_argument_group("layout")
    count(layout, "--gpus", "devices in all (default: 1, or as measured)", None)
    layout.add_argument("--zero", type=int, choices=range(4), default=0, help="default: 0")
    layout.add_argument("--recompute", choices=RECOMPUTE, default="none", help="default: none")
    count(layout, "--tensor-parallel", "default: 1", 1)
    count(layout, "--pipeline-parallel", "default: 1", 1)
    count(layout, "--ulysses", "default: 1", 1)
    layout.add_argument("--sequence-parallel", action="store_true", help="Megatron's kind")
    layout.add_argument("--fused-attention", action="store_true", help="it stores no scores")

    hardware = parser.add_argument_group("hardware and speed")
    hardware.add_argument(
        "--device",
        type=checked(named_device),
        help="such as v100 or a100-80gb; with no speed given, it is predicted",
    )
    hardware.add_argument(
        "--price", type=checked(values.price), help="dollars per device-hour: 3.90 or 31.22/8"
    )
    speed = hardware.add_mutually_exclusive_group()
    speed.add_argument(
        "--tflops", type=rate, help="sustained by each device, recomputation included"
    )
    speed.add_argument("--results", type=Path, metavar="FILE", help="from --hw-json, or a baseline")
    speed.add_argument("--days", type=rate, help="a deadline, to learn the speed that it needs")
    hardware.add_argument(
        "-k", dest="case", metavar="CASE", help="the case to use in --results or --counts"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.counts:
        return _run_counted(arguments)
    if arguments.case and not arguments.results:
        raise HwbenchError("-k picks a case from --results, which is not given")
    plan, notes = _measured_plan(arguments) if arguments.results else (_plan(arguments), [])
    plan = with_predicted_speed(plan)
    if arguments.json:
        print(json.dumps(as_json(plan, notes), indent=2))
    else:
        print(as_text(plan, notes))
    return 0


def _run_counted(arguments: argparse.Namespace) -> int:
    from pytest_hwbench.planning import measured
    from pytest_hwbench.records.counts import Count
    from pytest_hwbench.records.measurement import Measurement

    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name, default in vars(parser.parse_args([])).items():
        if name not in _WITH_COUNTS and getattr(arguments, name) != default:
            what = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
            raise HwbenchError(f"--counts fixes the model, layout and card, so leave out {what}")
    count = measured.read_training(arguments.counts, arguments.case, Count)
    gpus, group = arguments.gpus or count.settings.world_size, count.settings.layout.group_size
    if gpus % group:
        raise HwbenchError(f"--gpus {gpus} is not a multiple of the layout's {group} ranks")
    steps, tflops = arguments.steps, arguments.tflops
    if length := arguments.tokens or arguments.samples:
        if not (per_rank := count.tokens if arguments.tokens else count.samples):
            raise HwbenchError(f"{count.key.id} counted no tokens: give --samples or --steps")
        steps = length / (per_rank * gpus / group)
    if arguments.results:
        timed = measured.read_training(arguments.results, arguments.case, Measurement)
        tflops = measured.tflops_per_device(timed)
    card = known_cards().get(name := count.key.hardware.device)
    plan = measured.CountedPlan(
        count=count,
        gpus=gpus,
        steps=steps,
        tflops=tflops,
        deadline_days=arguments.days,
        price=arguments.price,
        prediction=predict_count(count, name, card) if card and count.counts.kernels else None,
    )
    print(json.dumps(plan.figures(), indent=2) if arguments.json else plan.as_text())
    return 0


def _plan(arguments: argparse.Namespace, shape: Shape | None = None, gpus: int = 1) -> Plan:
    if arguments.ulysses > 1 and arguments.tensor_parallel > 1:
        raise HwbenchError("--ulysses and --tensor-parallel can't be combined")
    job = Job(
        model=_model(arguments, shape),
        gpus=arguments.gpus or gpus,
        layout=Layout(
            zero=arguments.zero,
            engine="deepspeed" if arguments.ulysses > 1 else "torch",
            tensor_parallel=arguments.tensor_parallel,
            sequence_parallel=arguments.sequence_parallel,
            ulysses=arguments.ulysses,
        ),
        pipeline_parallel=arguments.pipeline_parallel,
        micro_batch=arguments.micro_batch,
        global_batch=arguments.global_batch,
        recompute=arguments.recompute,
        fused_attention=arguments.fused_attention,
    )
    if arguments.steps and not job.global_batch:
        raise HwbenchError("--steps needs --global-batch")
    samples = arguments.samples or (arguments.steps and arguments.steps * job.global_batch)
    tokens = arguments.tokens or (samples and samples * job.model.seq_length)
    if arguments.days and not tokens:
        raise HwbenchError("--days needs --tokens, --samples or --steps")
    return Plan(
        job=job,
        tokens=tokens,
        device=arguments.device,
        tflops=arguments.tflops,
        deadline_days=arguments.days,
        price=arguments.price,
    )


def _measured_plan(arguments: argparse.Namespace) -> tuple[Plan, list[str]]:
    from pytest_hwbench.planning import measured
    from pytest_hwbench.records.measurement import Measurement
    from pytest_hwbench.reports.wording import bracketed, conditions, plural

    measurement = measured.read_training(arguments.results, arguments.case, Measurement)
    settings, device = measurement.settings, measured.device_of(measurement)
    plan = _plan(arguments, settings.shape, settings.world_size)
    price = measurement.price_per_hour
    plan = replace(
        plan,
        tflops=measured.tflops_per_device(measurement),
        device=plan.device or device,
        price=plan.price or (price / settings.world_size if price else None),
    )
    notes = [
        f"the speed was measured by {measurement.key.id}{bracketed(conditions(measurement.key))} "
        f"on {settings.world_size} x {device.name}, "
        f"in {plural(len(measurement.launches), 'launch')}",
        "each device is assumed to keep that FLOP/s with this plan's model, layout and devices",
    ]
    return plan, notes


def _model(arguments: argparse.Namespace, measured: Shape | None) -> Model:
    given = {f.name: size for f in fields(Shape) if (size := getattr(arguments, f.name))}
    if arguments.parameters:
        if arguments.model or given.keys() - {"seq_length"}:
            raise HwbenchError("--parameters stands in for a model's name and dimensions")
        length = arguments.seq_length or Shape.seq_length
        return Model(parameters=arguments.parameters, seq_length=length)
    if arguments.model:
        name = values.one_of("model", *NAMED)(arguments.model.lower())
        return Model.of(replace(NAMED[name], **given))
    if measured:
        return Model.of(replace(measured, **given))
    if missing := [f"--{name}" for name in ("layers", "hidden", "heads") if name not in given]:
        raise HwbenchError(f"name a model, such as gpt2-xl, or give {', '.join(missing)}")
    return Model.of(Shape(**given))


def _amount(text: str) -> int:
    scale = _SUFFIXES.get(text[-1:].upper())
    number = _float(text[:-1]) * scale if scale else _float(text)
    if not 1 <= number <= 1e18:
        raise HwbenchError(f"expected an amount from 1 to 1e18, such as 300B, not {text!r}")
    return round(number)


def _positive(text: str) -> float:
    if not 1e-6 <= (number := _float(text)) <= 1e6:
        raise HwbenchError(f"expected a number from 0.000001 to a million, not {text!r}")
    return number


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
