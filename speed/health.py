"""How often `hwbench health` blames the right part: `python -m speed.health`."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from pytest_hwbench.health.blame import diagnose_fleet
from pytest_hwbench.health.examination import schedule
from pytest_hwbench.health.records import HealthReport, Sampled
from pytest_hwbench.health.slowness import rounds_needed
from pytest_hwbench.records.baselines import read_measurements
from pytest_hwbench.scratch import scratch_folder

_NODES, _CARDS = 1024, 8
_BAD_NODES = {"n17": "card", "n400": "network", "n1001": "network"}


def main() -> int:
    parts: dict[str, Callable[[], bool]] = {
        "cores": lambda: _cores(arguments.runs),
        "cards": _cards,
        "link": _link,
        "fleet": lambda: [_fleet(0.5), _fleet(0.7)][0],  # The second shows where its reach ends.
    }
    parser = argparse.ArgumentParser("python -m speed.health", description=__doc__)
    parser.add_argument("--only", action="append", choices=list(parts), help="can repeat")
    parser.add_argument("--runs", type=int, default=20, help="quiet runs, and as many busy ones")
    arguments = parser.parse_args()
    met = [parts[name]() for name in arguments.only or parts]
    return 0 if all(met) else 1


def _health(folder: Path, *words: str) -> tuple[list[str], float]:
    """The suspects' names, and the command's seconds."""
    path, start = folder / "health.json", time.monotonic()
    command = ["-m", "pytest_hwbench.cli", "health", f"--hw-json={path}", f"--past={folder}/past"]
    done = subprocess.run([sys.executable, *command, *words], capture_output=True, text=True)
    if done.returncode > 1:
        raise SystemExit(done.stderr)
    suspects = HealthReport(**json.loads(path.read_text())).suspects
    for part in suspects:
        print(f"  {part.label}: {part.evidence[0]}", file=sys.stderr, flush=True)
    return [part.name for part in suspects], time.monotonic() - start


def _cores(runs: int) -> bool:
    """Quiet and busy runs alternate, and share a past."""
    cores, quiet, right, seconds = sorted(os.sched_getaffinity(0)), 0, 0, []
    with scratch_folder() as folder:
        for run in range(runs):
            blamed, took = _health(folder)
            quiet += not blamed
            seconds.append(took)
            core = cores[run % len(cores)]
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    os.sched_setaffinity(busy.pid, [core])
                    right += _health(folder)[0] == [f"core {core}"]
                finally:
                    busy.kill()
    print(f"quiet: nothing was blamed in {quiet} of {runs} runs, of {median(seconds):.0f} s each")
    print(f"one core busy: it alone was blamed in {right} of {runs} runs")
    return quiet == runs and right >= 0.95 * runs and median(seconds) < 60


def _cards() -> bool:
    with scratch_folder() as folder:
        cards = "3xa100,a100:slowdown=1.111,3xa100,a100:throttled"
        blamed, seconds = _health(folder, f"--hw-simulate={cards}")
    print(f"simulated cards, cuda:3 10% slower and cuda:7 throttled: {blamed}, {seconds:.0f} s")
    return blamed == ["cuda:3", "cuda:7"]


def _link() -> bool:
    """It needs root. Each node has one core, so that the nodes' own speeds are not judged."""
    with scratch_folder() as folder, _namespaces(4) as hosts:
        narrow = "root tbf rate 200mbit burst 64k latency 1s"
        subprocess.run(f"tc -n {hosts[2]} qdisc add dev link0 {narrow}".split(), check=True)
        enter = f"env GLOO_SOCKET_IFNAME=link0 HWBENCH_LOCK_DIR={folder}/{{host}} taskset -c 0"
        launcher = f"--hw-launcher=ip netns exec {{host}} {enter}"
        blamed, seconds = _health(folder, f"--hw-hosts={','.join(hosts)}", launcher)
    print(f"four namespaces, the link of {hosts[2]} narrowed: {blamed}, {seconds:.0f} s")
    return blamed == [hosts[2]]


@contextmanager
def _namespaces(count: int) -> Iterator[list[str]]:
    """Nodes on one switch. Each is named by its address, which exists nowhere else."""
    switch, hosts = f"hwbench-{os.getpid()}", [f"10.77.0.{n + 1}" for n in range(count)]

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    with ExitStack() as stack:
        for name in (switch, *hosts):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add switch0 up type bridge")
        for port, host in enumerate(hosts):
            ip(f"link add link0 netns {host} type veth peer name port{port} netns {switch}")
            ip(f"-n {switch} link set port{port} master switch0 up")
            ip(f"-n {host} address add {host}/24 dev link0")
            ip(f"-n {host} link set link0 up")
            ip(f"-n {host} link set lo up")
        yield hosts


def _fleet(card_speed: float) -> bool:
    """A simulation. Its noise is that of the step times in this repository's CPU baselines."""
    files = sorted((Path(__file__).parents[1] / "baselines").glob("*/*gpt2*.json"))
    launches = [x.step_seconds for f in files for m in read_measurements(f) for x in m.launches]
    noise = np.concatenate([np.median(steps) / np.array(steps) for steps in launches])
    random, rounds = np.random.default_rng(0), rounds_needed(64 * _NODES)

    def part(speed: float, **fields: Any) -> Sampled:
        start = random.integers(len(noise) - rounds)  # A stretch, since neighbours err together.
        own = speed * random.normal(1, 0.01) * noise[start : start + rounds]
        return Sampled(**fields, samples={"speed": own.tolist()}, units={"speed": "B/s"})

    names, pairs = [f"n{n}" for n in range(_NODES)], schedule(_NODES)
    bad_link = tuple(names[end] for end in pairs[3][100])
    parts = [Sampled(kind="host", host=name, name=name, model="node") for name in names]
    for name in names:
        for card in range(_CARDS):
            slow = (_BAD_NODES.get(name), card) == ("card", 2)
            fields = {"kind": "accelerator", "host": name, "name": f"cuda:{card}", "model": "card"}
            parts.append(part(card_speed if slow else 1, **fields))
    for ends in (tuple(names[end] for end in pair) for each in pairs for pair in each):
        slow = ends == bad_link or "network" in map(_BAD_NODES.get, ends)
        fields = {"kind": "link", "host": "", "name": " <-> ".join(ends), "model": "link"}
        parts.append(part(0.4 if slow else 1, **fields, ends=ends))
    start = time.monotonic()
    blamed = {each.label for each in diagnose_fleet(parts, {}).suspects}
    print(
        f"a simulation of {_NODES:,} nodes, one card at {card_speed:.0%} of its speed: blamed "
        f"{sorted(blamed)} after {len(pairs)} rounds of "
        f"pairs, with {rounds} samples of each; judging took {time.monotonic() - start:.1f} s"
    )
    return blamed == {"cuda:2 on n17", "n400", "n1001", " <-> ".join(bad_link)}


if __name__ == "__main__":
    sys.exit(main())
