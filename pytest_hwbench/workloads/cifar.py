"""Convolutional networks on CIFAR-10."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.transforms import Compose, RandomCrop, RandomHorizontalFlip, Resize

from pytest_hwbench.case import Case, Scale, Training
from pytest_hwbench.workloads.data.images import image_batches
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.sources import CIFAR_10
from pytest_hwbench.workloads.optimizers import sgd

CLASSES = 10
PIXELS = 32
MEAN = (0.4914, 0.4822, 0.4465)
DEVIATION = (0.2470, 0.2435, 0.2616)
LEARNING_RATES: dict[Scale, float] = {"small": 0.001, "full": 0.1}
FULL_BATCH_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class ResNetSize:
    blocks: tuple[int, int, int, int]
    width: int = 64
    """Channels inside the first stage's blocks."""
    expansion: int = 4
    """A block of the first stage puts out 64 times this many channels."""
    zero_init_residual: bool = False
    """Without it, a rounding error grows into another loss curve within 25 steps."""


RESNET50_SIZES: dict[Scale, ResNetSize] = {
    "small": ResNetSize(blocks=(2, 2, 2, 2), width=16, expansion=1, zero_init_residual=True),
    "full": ResNetSize(blocks=(3, 4, 6, 3)),
}


def resnet50(case: Case, *, loader_workers: int | None) -> Training:
    size = RESNET50_SIZES[case.scale]
    block = type("Bottleneck", (Bottleneck,), {"expansion": size.expansion})
    model = ResNet(
        block,
        size.blocks,
        num_classes=CLASSES,
        width_per_group=size.width,
        zero_init_residual=size.zero_init_residual,
    )
    return _training(case, model, loader_workers)


def _training(case: Case, model: nn.Module, loader_workers: int | None) -> Training:
    augment = Compose(
        [Resize((PIXELS, PIXELS)), RandomCrop(PIXELS, padding=4), RandomHorizontalFlip()]
    )
    batches = image_batches(
        case, CIFAR_10, classes=CLASSES, pixels=PIXELS, augment=augment, workers=loader_workers
    )
    flops = _image_flops(model)
    rate = LEARNING_RATES[case.scale]
    if case.scale == "full":
        rate *= min(1, case.global_batch_size / FULL_BATCH_SIZE)  # Smaller batches would diverge.
    if case.batch_size == 1:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_pre_hook(_freeze_on_one_pixel)
    layout = torch.channels_last if case.backend == "cuda" else torch.contiguous_format

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        mean, deviation = _channel_statistics(batch["images"].device)
        images = batch["images"].to(torch.float32, memory_format=layout).sub_(mean).div_(deviation)
        return cross_entropy(model(images), batch["labels"])

    return Training(
        model=model.to(memory_format=layout),
        batches=batches,
        loss=loss,
        optimizer=sgd(case, rate),
        flops=lambda batch: len(batch["images"]) * flops,
    )


def _freeze_on_one_pixel(layer: nn.Module, inputs: tuple[Tensor]) -> None:
    """One pixel of one image has no batch statistics, so the running ones stand in."""
    layer.training = inputs[0].shape[2:].numel() > 1


@cache
def _channel_statistics(device: torch.device) -> tuple[Tensor, ...]:
    """Kept for each device, because copying them there makes the host wait."""
    return (255 * torch.tensor([MEAN, DEVIATION], device=device)).view(2, 3, 1, 1).unbind()


def _image_flops(model: nn.Module) -> int:
    """Six operations a weight at each output position: two forward and four backward."""
    counts = []

    def count(layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        counts.append(6 * layer.weight.numel() * output.shape[2:].numel())

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with torch.no_grad():
        model.eval()(torch.empty(0, 3, PIXELS, PIXELS))  # no images: shapes without arithmetic
    model.train()
    for hook in hooks:
        hook.remove()
    return sum(counts)
