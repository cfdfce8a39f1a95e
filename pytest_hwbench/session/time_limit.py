"""Stopping a run at its time limit."""

import signal
import threading


class TimeLimit:
    """Sends this process SIGTERM after some seconds, whatever it is then waiting for."""

    def __init__(self, seconds: float) -> None:
        self.reached = False
        # Not SIGALRM, which pytest-timeout uses.
        self._timer = threading.Timer(seconds, self._stop, [threading.get_ident()])
        self._timer.daemon = True
        self._timer.start()

    def cancel(self) -> None:
        self._timer.cancel()

    def _stop(self, thread: int) -> None:
        self.reached = True
        signal.pthread_kill(thread, signal.SIGTERM)
