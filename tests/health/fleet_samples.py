"""Made-up samples for the health verdicts."""

import numpy as np

from pytest_hwbench.health.records import Sampled
from pytest_hwbench.health.slowness import rounds_needed

ROUNDS = rounds_needed(64)


def samples(speed, seed, noise=0.01, rounds=ROUNDS):
    return list(speed * np.exp(np.random.default_rng(seed).normal(0, noise, rounds)))


def device(index, speed=100.0, *, host="a", seed=0, noise=0.01, rounds=ROUNDS, **fields):
    return Sampled(
        **{"kind": "accelerator", "model": "A100", "digest": 7} | fields,
        host=host,
        name=f"cuda:{index}",
        samples={"product": samples(speed, [seed, index], noise, rounds)},
        units={"product": "FLOP/s"},
    )


def host(name, **fields):
    return Sampled(kind="host", host=name, name=name, model="8 x A100", **fields)


def link(one, other, speed=100.0, *, inside=""):
    return Sampled(
        kind="link",
        host=inside,
        name=f"{one} <-> {other}",
        model="inside" if inside else "between",
        ends=(one, other),
        samples={"exchange": samples(speed, list(f"{one}{other}".encode()))},
        units={"exchange": "B/s"},
    )
