"""The slowdown that `hwbench calibrate` plants: a fixed amount of real work in every step."""

from dataclasses import replace
from typing import Any

import torch

from pytest_hwbench.case import Training
from pytest_hwbench.worker.backends import Backend


def add_work(training: Training, products: int, backend: Backend) -> Training:
    if not products:
        return training
    side = 64 if backend.device.type == "cpu" else 1024
    matrix = torch.full((side, side), 1 / side, device=backend.device)
    product = torch.empty_like(matrix)

    def loss(model: Any, batch: Any) -> Any:
        for _ in range(products):
            torch.mm(matrix, matrix, out=product)
        return training.loss(model, batch)

    return replace(training, loss=loss)
