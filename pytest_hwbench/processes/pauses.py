"""A launch's own time: the monotonic clock, less the stretches in which the launch was stopped."""

import time


class Pauses:
    """The pauses of a launch that begins now."""

    def __init__(self) -> None:
        self._left_out = time.monotonic()
        """All that lies before the pauses in the list."""
        self._recent: list[tuple[float, float]] = []
        self._since = 0.0

    def begin(self) -> None:
        self._since = time.monotonic()

    def end(self) -> None:
        self._recent.append((self._since, time.monotonic()))

    def forget_earlier(self) -> None:
        """No moment before now will be asked for."""
        self._left_out += sum(end - start for start, end in self._recent)
        self._recent = []

    def own_seconds(self, moment: float) -> float:
        paused = sum(min(moment, end) - start for start, end in self._recent if start < moment)
        return moment - self._left_out - paused
