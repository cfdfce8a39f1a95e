"""Count 40 models of timm and transformers on the simulated card, and check their FLOPs.

The other count is torch's own, of the same step on the CPU, with attention written as matrix
products. Only its formula for a convolution's backward pass is replaced, by that of the forward
pass for each gradient.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_hwbench import Case, Training
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.request import Request
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace.side import Interpreter, Side, locate

_TIMM = [
    *("efficientnet_b0", "mobilenetv2_100", "mobilenetv3_small_100", "ghostnet_100", "mixnet_s"),
    *("convnext_atto", "convnextv2_atto", "regnety_004", "resnext26ts", "densenet121"),
    *("repvgg_a0", "eca_nfnet_l0", "mixer_s32_224", "poolformer_s12", "focalnet_tiny_srf"),
    *("vit_tiny_patch16_224", "deit3_small_patch16_224", "swin_tiny_patch4_window7_224"),
    *("maxvit_nano_rw_256", "pvt_v2_b0", "levit_128s", "mobilevit_xxs"),
]
_TEXT = {
    **dict.fromkeys(["gpt2", "llama", "qwen3", "gemma2", "opt", "bloom"], "AutoModelForCausalLM"),
    **dict.fromkeys(["mixtral", "qwen2_moe", "mamba"], "AutoModelForCausalLM"),
    **dict.fromkeys(["bert", "deberta-v2", "modernbert"], "AutoModelForMaskedLM"),
    **dict.fromkeys(["t5", "bart"], "AutoModelForSeq2SeqLM"),
}
_OTHERS = ("wav2vec2", "whisper", "detr", "qwen2_vl")
_SMALL = {
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"], 256),
    **dict.fromkeys(["layerdrop", "encoder_layerdrop", "decoder_layerdrop"], 0.0),
    "hidden_size": 128,
    "head_dim": 32,
    "word_embed_proj_dim": 128,
    "num_experts": 8,
}


def _small(config: Any) -> Any:
    for name, value in _SMALL.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    if getattr(config, "layer_types", None) and config.model_type != "mamba":
        config.layer_types = config.layer_types[:2]
    return config


def _model_and_batch(name: str) -> tuple[Any, dict[str, Any]]:
    import timm
    import torch
    import transformers
    from transformers import AutoConfig

    if name in _TIMM:
        model = timm.create_model(name)
        return model, {"x": torch.randn(2, *model.default_cfg["input_size"])}
    config, ids = _small(AutoConfig.for_model(name)), torch.randint(3, 30, (2, 32))
    if name in _TEXT:
        config.decoder_start_token_id = 0
        model = getattr(transformers, _TEXT[name]).from_config(config)
        return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    if name == "wav2vec2":
        sound = {
            "input_values": torch.randn(2, 16000),
            "attention_mask": torch.ones(2, 16000).long(),
        }
        return transformers.AutoModelForCTC.from_config(config), sound | {
            "labels": ids[:, :8].clone()
        }
    if name == "whisper":
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config)
        return model, {"input_features": torch.randn(2, 80, 3000), "labels": ids}
    if name == "detr":
        boxes = {"class_labels": torch.tensor([0, 1]), "boxes": torch.full((2, 4), 0.4)}
        model = transformers.AutoModelForObjectDetection.from_config(config)
        return model, {"pixel_values": torch.randn(2, 3, 96, 96), "labels": [boxes, boxes]}
    _small(config.text_config).rope_parameters["mrope_section"] = [4, 6, 6]
    config.vision_config.update({"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 4})
    ids[:, 0], ids[:, 1:5] = config.vision_start_token_id, config.image_token_id
    images = {
        "pixel_values": torch.randn(32, 1176),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }
    model = transformers.AutoModelForImageTextToText.from_config(config)
    return model, {"input_ids": ids, "labels": ids, **images}


def _loss(model: Any, batch: dict[str, Any]) -> Any:
    return model(batch["x"]).float().square().mean() if "x" in batch else model(**batch).loss


def training(case: Case, name: str) -> Training:
    import torch

    model, batch = _model_and_batch(name)
    return Training(
        model=model.train(),
        batches=itertools.repeat(batch),
        loss=_loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0),
    )


def _torchs_count(name: str) -> int:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

    def backward(gradient: Any, source: Any, weight: Any, *rest: Any, **_: Any) -> int:
        return conv_flop_count(source, weight, gradient, rest[4]) * sum(rest[7][:2])

    model, batch = _model_and_batch(name)
    if name in ("mixtral", "qwen2_moe"):
        model.set_experts_implementation("eager")
    if name in _TIMM:
        model, batch = model.to("meta"), {"x": batch["x"].to("meta")}
    formulas = {torch.ops.aten.convolution_backward: backward}
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        _loss(model.train(), batch).backward()
    return int(counter.get_total_flops())


def main() -> int:
    names = [*_TIMM, *_TEXT, *_OTHERS]
    parser = argparse.ArgumentParser("python -m speed.model_counts", description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="can repeat")
    names = parser.parse_args().only or names
    from speed.model_counts import training as factory  # A worker can't import `__main__`.

    interpreter = Interpreter.here()
    interpreter = replace(interpreter, path=[str(Path(__file__).parents[1]), *interpreter.path])
    case, right = Case(device="a100", precision="bf16", batch_size=2), 0
    with Hosts(HostSettings(count=True)) as hosts:
        for name in names:
            job = Job(case=case, factory=locate(factory), arguments={"name": name})
            request = Request(id=name, side=Side(interpreter=interpreter, job=job), steps=2)
            result = gate.run(request, hosts)
            if result.count is None:
                print(f"{name}: {result.error}", flush=True)
                continue
            ratio = result.metrics["flops"].value / _torchs_count(name)
            right += abs(ratio - 1) <= 0.01
            remarks = [*result.count.counts.not_counted, *result.count.notes]
            print(f"{name}: {ratio:.4f}", *remarks, sep="; ", flush=True)
    print(f"{right} of {len(names)} ran, and were within 1%")
    return int(right < len(names))


if __name__ == "__main__":
    raise SystemExit(main())
