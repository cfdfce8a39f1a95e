"""From a folder of measurements to steps whose times are known."""

import csv
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_hwbench.devices.cuda.cards import CARDS
from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.planning.gpt_kernels import step_kernels
from pytest_hwbench.planning.models import Job, Model
from pytest_hwbench.planning.step_time import Step
from pytest_hwbench.records.profile import Kernel
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.simulator.gpus import SimulatedGpus, parse_gpus

Row = dict[str, Any]

_MODELS_OF_A_FAMILY = {"timm-train": 8, "timm-infer": 3}
_KERNELS_OF_A_TABLE = 600
_TIMING_SECONDS = 25e-6
"""What each of NeuSight's kernels includes. Those that it would distort are left out."""
_MPT_CARDS = {
    "a100_40gb": "NVIDIA A100-SXM4-40GB",
    "a100_80gb": "NVIDIA A100-SXM4-80GB",
    "h100_80gb": "NVIDIA H100 80GB HBM3",
}


@dataclass(frozen=True)
class Timed:
    """A step, or one kernel, and what it took."""

    source: str
    family: str
    """Empty for a kernel."""
    card: str
    step: Step
    seconds: float
    trains: bool = False


def read(folder: Path, cache: Path) -> list[Timed]:
    return [*_models(folder, cache), *_mpt(folder), *_kernels(folder)]


def _rows(folder: Path, source: str) -> list[Row]:
    """Those of the cards that we know."""
    with (folder / f"{source}.csv").open(newline="") as file:
        rows = [
            {k: int(v) if v.isdecimal() else v for k, v in x.items()} for x in csv.DictReader(file)
        ]
    return [row for row in rows if row["card"] in CARDS or row["card"] in _MPT_CARDS]


def _models(folder: Path, cache: Path) -> Iterator[Timed]:
    wanted = [*_timm_recipes(folder), *_gpt_recipes(folder)]
    traced = _traced([recipe for *_, recipe in wanted], cache)
    for source, row, recipe in wanted:
        if found := traced[json.dumps(recipe)]:
            kernels = [Kernel(**each) for each in found]
            step = Step(kernels, sum(x.calls for x in kernels), CARDS[row["card"]])
            seconds = float(row.get("step_ms") or row["total_ms"]) / 1e3
            yield Timed(
                source, row.get("family", "gpt"), row["card"], step, seconds, recipe["trains"]
            )


def _timm_recipes(folder: Path) -> Iterator[tuple[str, Row, Row]]:
    for source, most in _MODELS_OF_A_FAMILY.items():
        rows, trains = _rows(folder, source), source == "timm-train"
        rows = [x for x in rows if not x["compiled"] and (trains or x["torch"] >= "2.4")]
        for family in grouped(rows, lambda row: row["family"]).values():
            names = sorted({row["model"] for row in family})
            chosen = random.Random(0).sample(names, min(most, len(names)))
            for row in (x for x in family if x["model"] in chosen):
                recipe = {
                    name: row[name] for name in ("model", "channels_last", "batch", "image_size")
                }
                yield (
                    source,
                    row,
                    recipe | {"millions": float(row["params_millions"]), "trains": trains},
                )


def _gpt_recipes(folder: Path) -> Iterator[tuple[str, Row, Row]]:
    """Switch's experts were padded, and the rows with four ranks ran Megatron-LM."""
    configs = json.loads((folder / "transformers-configs.json").read_text())
    for row in _rows(folder, "transformers"):
        config = configs[row["model"]]
        if config["model_type"] == "gpt2" and row["ranks"] == 1 and not row["compiled"]:
            recipe = {name: row[name] for name in ("model", "batch", "seq_len")}
            yield "transformers", row, recipe | {"config": config, "trains": row["mode"] == "train"}


def _traced(recipes: list[Row], cache: Path) -> dict[str, list[Row] | None]:
    def known() -> dict[str, list[Row] | None]:
        lines = map(json.loads, cache.read_text().splitlines())
        return {json.dumps(line["recipe"]): line["kernels"] for line in lines}

    cache.touch()
    if lacking := sorted(set(map(json.dumps, recipes)) - known().keys()):
        with scratch_folder() as folder, cache.open("a") as file:
            card = SimulatedGpus(parse_gpus("rtx3090"), folder)
            subprocess.run(
                [sys.executable, "-m", "speed.prediction.tracing"],
                input=f"[{', '.join(lacking)}]".encode(),
                stdout=file,
                env=card.cuda_environ(os.environ) | {"HWBENCH_COUNTING": "1"},
                check=True,
            )
    return known()


def _mpt(folder: Path) -> Iterator[Timed]:
    """These are built from their shapes, as `hwbench plan` builds a GPT."""
    for row in (x for x in _rows(folder, "mpt-fsdp") if x["precision"] != "amp_fp8"):
        sizes = {"layers": row["layers"], "hidden": row["width"], "heads": row["heads"]}
        shape = Shape(**sizes, seq_length=row["seq_len"], vocab=50368)
        job = Job(
            model=Model.of(shape),
            gpus=row["ranks"],
            layout=Layout(zero=3 if row["sharding"] == "FULL_SHARD" else 2),
            micro_batch=row["micro_batch"],
            global_batch=row["micro_batch"] * row["accumulation"] * row["ranks"],
            recompute="full" if row["checkpointing"] else "none",
            fused_attention=True,
        )
        kernels, card = step_kernels(job, shape), _MPT_CARDS[row["card"]]
        step = Step(kernels, sum(x.calls for x in kernels), CARDS[card])
        yield Timed("mpt-fsdp", "mpt", card, step, float(row["step_s"]), trains=True)


def _kernels(folder: Path) -> Iterator[Timed]:
    for source, build in _TABLES.items():
        rows = _rows(folder, source)
        overhead = _TIMING_SECONDS * source.startswith("fp32")
        timed = [(x, float(x["ms"]) / 1e3 if "ms" in x else float(x["us"]) / 1e6) for x in rows]
        usable = [(x, seconds) for x, seconds in timed if seconds > 8 * overhead and _is_usable(x)]
        for row, seconds in random.Random(0).sample(usable, min(_KERNELS_OF_A_TABLE, len(usable))):
            step = Step([build(row)], 0, CARDS[row["card"]])
            yield Timed(source, "", row["card"], step, seconds - overhead)


def _is_usable(row: Row) -> bool:
    """A product of a few rows is decoding's, and the L40S node's links were faulty."""
    return row.get("m", 64) >= 64 and not ("us" in row and "L40S" in row["card"])


def _matmul(row: Row) -> Kernel:
    batch, m, n, k = row.get("batch", 1), row["m"], row["n"], row["k"]
    precision, width = ("fp32", 4) if "op" in row else ("half", 2)
    if row.get("op") == "linear":
        batch, m = 1, batch * m
    flops, moved = 2 * batch * m * n * k, width * batch * (m * k + k * n + m * n)
    return Kernel(
        kind="matmul", precision=precision, shape=[batch, m, n, k], flops=flops, bytes=moved
    )


def _attention(row: Row) -> Kernel:
    heads, length, width = row["batch"] * row["heads"], row["seq_len"], row["head_dim"]
    is_second = row["kernel"] in ("flash_attn", "flash_attn_fa2")
    return Kernel(
        kind=f"{'flash' if is_second else 'cudnn'} attention",
        precision="half",
        shape=[heads, length, length - length // 2 * row["causal"], width],
        flops=4 * heads * length**2 * width,
        bytes=4 * row["batch"] * length * width * (row["heads"] + row["kv_heads"]),
    )


def _convolution(row: Row) -> Kernel:
    side = (row["image_size"] + 2 * row["padding"] - row["kernel"]) // row["stride"] + 1
    m, n, k = row["batch"] * side**2, row["out_channels"], row["in_channels"] * row["kernel"] ** 2
    moved = 4 * (row["batch"] * row["in_channels"] * row["image_size"] ** 2 + n * k + m * n)
    flops = 2 * m * n * k
    return Kernel(
        kind="nchw convolution", precision="fp32", shape=[1, m, n, k], flops=flops, bytes=moved
    )


def _vector(row: Row) -> Kernel:
    kind = {"layer_norm": "norm", "softmax": "softmax"}.get(row["op"], "elementwise")
    tensors = 3 if row["op"] in ("add", "div", "mul", "pow") else 2
    return Kernel(kind=kind, bytes=4 * tensors * row["rows"] * row["columns"])


def _collective(row: Row) -> Kernel:
    kind = "all-reduce" if row["op"] == "all_reduce" else "collective"
    return Kernel(kind=kind, shape=[row["ranks"]], bytes=row["bytes"])


_TABLES = {
    "bf16-matmul": _matmul,
    "bf16-attention": _attention,
    "fp32-matmul": _matmul,
    "fp32-conv": _convolution,
    "fp32-vector": _vector,
    "collectives": _collective,
}
