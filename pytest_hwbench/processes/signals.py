"""Turning a request to stop into an orderly end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Stopped(KeyboardInterrupt):
    """Its text is the signal's name."""


@contextmanager
def unwinding_on(*numbers: signal.Signals) -> Iterator[None]:
    """Raise `Stopped` at the first of these signals, and let no later one spoil the cleaning up.

    A signal that is ignored, as under nohup, or that has a handler already, is left as it is.
    """
    usual = (signal.SIG_DFL, signal.default_int_handler)
    in_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in numbers if in_main and signal.getsignal(number) in usual]

    def stop(received: int, _: object) -> None:
        for number in taken:
            signal.signal(number, signal.SIG_IGN)
        raise Stopped(signal.Signals(received).name)

    with ExitStack() as stack:
        for number in taken:
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def signals_deferred() -> Iterator[list[int]]:
    """List the requests to stop, in place of obeying them. A second Ctrl-C is obeyed."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        for number in numbers:
            if in_main and signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
