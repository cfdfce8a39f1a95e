"""Batches of labelled images, which stay uint8 until they are on the device."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import pil_to_tensor

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data import order
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.photos import Photo, list_photos
from pytest_hwbench.workloads.data.sources import DataSet, locate

MAX_DEFAULT_WORKERS = 8
PATTERN_CELLS = 4


def image_batches(
    case: Case,
    data_set: DataSet,
    *,
    classes: int,
    pixels: int,
    augment: Callable[[Image], Image],
    workers: int | None,
) -> Iterator[Batch]:
    """Endless batches of `images` and `labels`. `augment` returns a square of `pixels`."""
    if workers is None:
        workers = _default_workers(case)
    if not isinstance(workers, int) or workers < 0:
        raise HwbenchError(f"loader_workers must be a whole number from 0 up, not {workers!r}")
    if case.data == "synthetic":
        return order.prebuilt(case, partial(_synthetic_batch, case, classes, pixels))

    source = locate(case.data, data_set)
    photos = list_photos(source, classes)
    steps = order.shuffled(case, len(photos), unit="images", source=source.folder or source)
    loader = DataLoader(
        _Augmented(case, photos, augment),
        sampler=enumerate(steps),
        batch_size=None,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # shares the tables' memory maps
        pin_memory=case.backend == "cuda",
        generator=torch.Generator(),  # or the loader draws from the one that dropout uses
    )
    return _raising(loader)


def _default_workers(case: Case) -> int:
    if case.backend == "cpu":
        return 0  # they would compete with the training for its cores
    return max(2, min(MAX_DEFAULT_WORKERS, len(os.sched_getaffinity(0)) // case.world_size - 1))


def _synthetic_batch(case: Case, classes: int, pixels: int, indices: list[int]) -> Batch:
    """Each class is a coarse grid of colours, under noise."""
    grid = (classes, 3, PATTERN_CELLS, PATTERN_CELLS)
    patterns = order.generator(case, "patterns").integers(128, size=grid, dtype=np.uint8)
    cell = np.arange(pixels) * PATTERN_CELLS // pixels
    images = np.empty((case.batch_size, 3, pixels, pixels), np.uint8)
    labels = np.empty(case.batch_size, np.int64)
    for row, index in enumerate(order.rank_share(case, indices)):
        random = order.generator(case, "image", index)
        labels[row] = random.integers(classes)
        noise = random.integers(128, size=images.shape[1:], dtype=np.uint8)
        images[row] = patterns[labels[row]].take(cell, axis=2).take(cell, axis=1) + noise
    return {"images": torch.from_numpy(images), "labels": torch.from_numpy(labels)}


@dataclass(frozen=True)
class _Augmented(Dataset[Batch | HwbenchError]):
    """From a step's number and global indices to this rank's batch.

    Errors are returned, because a DataLoader buries a raised one in its worker's traceback.
    """

    case: Case
    photos: list[Photo]
    augment: Callable[[Image], Image]

    def __getitem__(self, index: tuple[int, list[int]]) -> Batch | HwbenchError:
        step, indices = index
        seeds = order.generator(self.case, "augment", step).integers(2**32, size=len(indices))
        photos = [self.photos[each] for each in order.rank_share(self.case, indices)]
        images = []
        # torchvision draws from the global generator, which the training must get back unchanged.
        with torch.random.fork_rng(devices=[]):
            for photo, seed in zip(
                photos, order.rank_share(self.case, seeds.tolist()), strict=True
            ):
                torch.default_generator.manual_seed(seed)
                try:
                    images.append(pil_to_tensor(self.augment(photo.decode())))
                except HwbenchError as error:
                    return error
        labels = torch.tensor([photo.label for photo in photos])
        return {"images": torch.stack(images).contiguous(), "labels": labels}


def _raising(loader: Iterable[Batch | HwbenchError]) -> Iterator[Batch]:
    for batch in loader:
        if isinstance(batch, HwbenchError):
            raise batch
        yield batch
