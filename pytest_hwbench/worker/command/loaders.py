"""Counting the samples and the tokens that a job takes from its DataLoaders."""

import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pytest_hwbench.worker import batches
from pytest_hwbench.worker.clock import Step


@dataclass(frozen=True)
class Loader:
    """A DataLoader, as its first batch showed it."""

    sampler: object = None
    batch_size: int = 0
    batches: int | None = None
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    in_thread: bool = False

    @classmethod
    def of(cls, iterator: Any, batch: Any, declared: int) -> "Loader":
        sampler = iterator._index_sampler
        size = getattr(sampler, "batch_size", None) or batches.count_samples(batch, declared)
        count = None
        with suppress(TypeError):  # An iterable data set has no length.
            count = len(sampler)
        in_thread = threading.current_thread() is not threading.main_thread()
        return cls(sampler, size, count, batches.shapes(batch), in_thread)

    def samples(self, iterator: Any, batch: Any) -> int:
        """The sampler's word holds for any layout of a batch, but the last may be short."""
        if not getattr(self.sampler, "batch_size", None):
            return batches.count_samples(batch, self.batch_size)
        if iterator._num_yielded != self.batches:
            return self.batch_size
        return min(self.batch_size, batches.count_samples(batch, self.batch_size))


class Fetched:
    """The batches that no backward pass has followed yet, from the loader that was read last."""

    def __init__(self, declared_batch_size: int) -> None:
        self.loader = Loader()
        self._declared = declared_batch_size
        self._sizes: deque[tuple[int, int | None]] = deque()
        self._training = self.loader
        self._training_sizes = self._sizes

    def add(self, iterator: Any, batch: Any) -> None:
        sampler = iterator._index_sampler
        if sampler is self._training.sampler:
            self.loader, self._sizes = self._training, self._training_sizes
        elif sampler is not self.loader.sampler:
            # The last one's batches were not for training, since no backward pass took them.
            self.loader, self._sizes = Loader.of(iterator, batch, self._declared), deque()
        self._sizes.append((self.loader.samples(iterator, batch), batches.count_tokens(batch)))

    def move_to(self, step: Step) -> None:
        """Give a step the batches that its backward pass is for."""
        self._training, self._training_sizes = self.loader, self._sizes
        # A thread that reads ahead has fetched later steps' batches too.
        count = min(1, len(self._sizes)) if self.loader.in_thread else len(self._sizes)
        for _ in range(count):
            samples, tokens = self._sizes.popleft()
            step.samples += samples
            step.tokens = None if tokens is None else (step.tokens or 0) + tokens
