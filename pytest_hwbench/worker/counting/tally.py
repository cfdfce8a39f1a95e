"""The work of some steps, or of one CUDA graph, summed by line and by kind of kernel."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from pytest_hwbench.registry.metrics import COUNTED, KERNEL_LAUNCHES, PEAK_MEMORY
from pytest_hwbench.worker.counting.kernels import Kernel
from pytest_hwbench.worker.counting.places import Place
from pytest_hwbench.worker.protocol import KernelWork, SiteWork
from pytest_hwbench.worker.source_lines import source_line

CALLS, UPLOADS = "calls", "uploads"


class Site(NamedTuple):
    """An operator at one place."""

    operator: str
    place: Place
    precision: str | None = None


class Tally:
    """Counts that add up."""

    def __init__(self) -> None:
        self.sites: defaultdict[Site, Counter[str]] = defaultdict(Counter)
        self.kernels: Counter[Kernel] = Counter()
        self.not_counted: dict[str, None] = {}
        """The operators whose arithmetic has no rule."""

    def add_replay(self, graph: "Tally") -> None:
        """The host launches a graph's kernels all at once."""
        for site, counts in graph.sites.items():
            self.sites[site].update({k: v for k, v in counts.items() if k != KERNEL_LAUNCHES})
        self.kernels.update(graph.kernels)
        self.not_counted |= graph.not_counted

    def totals(self, steps: int) -> dict[str, float]:
        return {name: sum(x[name] for x in self.sites.values()) / steps for name in COUNTED}

    def by_line(self, at_peak: Counter[Hashable], steps: int) -> Iterator[SiteWork]:
        """Join the sites that differ only in a module's index."""
        owners = {site: size for site, size in at_peak.items() if isinstance(site, Site) and size}
        groups = defaultdict(list)
        for site in dict.fromkeys([*self.sites, *owners]):
            position, module, backward = site.place
            pattern, source = re.sub(r"\b\d+\b", "*", module), position and source_line(position)
            groups[site.operator, source, pattern, backward, site.precision].append(site)
        for (operator, source, pattern, backward, precision), members in groups.items():
            total = sum((self.sites.get(site, Counter()) for site in members), Counter[str]())
            counts = {name: total[name] / steps for name in COUNTED}
            counts[PEAK_MEMORY] = sum(owners.get(site, 0) for site in members)
            modules = {site.place.module for site in members}
            yield SiteWork(
                operator=operator,
                module=pattern if len(modules) > 1 else modules.pop(),
                source=source,
                backward=backward,
                precision=precision,
                uploads=bool(total[UPLOADS]),
                calls=total[CALLS] / steps,
                counts={name: value for name, value in counts.items() if value},
            )

    def by_kernel(self, steps: int) -> Iterator[KernelWork]:
        """Kernels with no shape are joined if their sizes are within a factor of two."""
        groups = defaultdict(list)
        for kernel, calls in sorted(self.kernels.items()):
            like = kernel.kind, kernel.precision, kernel.shape, kernel.bytes.bit_length()
            groups[like].append((kernel, calls))
        for (kind, precision, shape, _), members in groups.items():
            calls = sum(count for _, count in members)
            yield KernelWork(
                kind=kind,
                precision=precision,
                shape=list(shape),
                calls=calls / steps,
                flops=sum(x.flops * count for x, count in members) // calls,
                bytes=sum(x.bytes * count for x, count in members) // calls,
            )
