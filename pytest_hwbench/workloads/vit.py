"""The Vision Transformer."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import Compose, RandomHorizontalFlip, RandomResizedCrop
from transformers import ViTConfig, ViTForImageClassification

from pytest_hwbench.case import Case, Scale, Training
from pytest_hwbench.workloads.data.images import image_batches
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.sources import FOOD_101
from pytest_hwbench.workloads.optimizers import adamw
from pytest_hwbench.workloads.transformer import MAX_GRAD_NORM, TransformerSize, dropout_or

CLASSES = 101
PATCH_PIXELS = 16


@dataclass(frozen=True, kw_only=True)
class Size(TransformerSize):
    pixels: int = 224


SIZES: dict[Scale, Size] = {
    "small": Size(hidden=128, layers=2, heads=4, pixels=112, learning_rate=5e-4),
    "full": Size(hidden=768, layers=12, heads=12, learning_rate=2e-5),
}


def image_classification(
    case: Case, *, dropout: float | None, loader_workers: int | None
) -> Training:
    size = SIZES[case.scale]
    batches = image_batches(
        case,
        FOOD_101,
        classes=CLASSES,
        pixels=size.pixels,
        augment=Compose([RandomResizedCrop(size.pixels), RandomHorizontalFlip()]),
        workers=loader_workers,
    )
    patches = (size.pixels // PATCH_PIXELS) ** 2
    flops = (
        size.projection_flops(patches, 3 * PATCH_PIXELS**2)
        + size.layer_flops(patches + 1)
        + size.projection_flops(1, CLASSES)
    )
    return Training(
        model=_model(size, dropout_or(0.0, dropout)),
        batches=batches,
        loss=_loss,
        optimizer=adamw(case, size.learning_rate),
        max_grad_norm=MAX_GRAD_NORM,
        flops=lambda batch: len(batch["images"]) * flops,
    )


def _model(size: Size, dropout: float) -> ViTForImageClassification:
    config = ViTConfig(
        hidden_size=size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        intermediate_size=4 * size.hidden,
        image_size=size.pixels,
        patch_size=PATCH_PIXELS,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    config.num_labels = CLASSES
    config._attn_implementation = "sdpa"
    return ViTForImageClassification(config)


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    pixel_values = batch["images"].float().div_(127.5).sub_(1)  # mean and deviation 0.5
    return cross_entropy(model(pixel_values).logits, batch["labels"])
