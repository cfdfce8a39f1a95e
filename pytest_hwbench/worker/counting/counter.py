"""The dispatch mode that counts each operator's work, and sums it by line and module."""

import gc
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_hwbench.registry.metrics import (
    BYTES_MOVED,
    COLLECTIVE_BYTES,
    COUNTED,
    FLOPS,
    HOST_SYNCS,
    KERNEL_LAUNCHES,
    PEAK_MEMORY,
)
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.counting.memory import Memory
from pytest_hwbench.worker.counting.operators import Call, size_in_bytes, tensors
from pytest_hwbench.worker.counting.places import Place, Places, in_backward
from pytest_hwbench.worker.counting.values import Values
from pytest_hwbench.worker.protocol import Job, RankCounts, SiteWork
from pytest_hwbench.worker.source_lines import source_line

_CALLS, _HALF_FLOPS, _UPLOADS = "calls", "half_flops", "uploads"
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNSEEN_KERNELS = "on a CPU, the kernels that torch.compile generates are not counted"


class Site(NamedTuple):
    """An operator at one place."""

    operator: str
    place: Place


class WorkCounter(TorchDispatchMode):
    """Sees every operator from its making until the rank ends, and counts when told to."""

    supports_higher_order_operators = True

    def __init__(self, job: Job, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = backend.device.type
        self._places = Places()
        self._memory = Memory(backend)
        self.values = Values(self._places, others=job.other_values) if job.simulated else None
        self._sites: defaultdict[Site, Counter[str]] | None = None
        self._running: dict[int, Counter[str]] = {}
        """By thread, the counts of the operator that it is in."""
        self._in_child = False
        self._observed = backend.observe(self._on_device)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_in_child", True))
        if backend.profiles_kernels:
            self._wrap_generated_kernels()
        self.__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def count_in_fork(self) -> None:
        """A fork's operators are passed over, as a loader's are, unless it proves to be a rank."""
        self._in_child = False

    def begin(self) -> None:
        # Otherwise the peak would depend on when the collector happens to run.
        gc.disable()
        gc.collect()
        self._memory.begin()
        self._sites = defaultdict(Counter)

    def end_step(self) -> None:
        self._places.end_step()
        if self._sites is not None:
            gc.collect(0)
        if self.values:
            self.values.end_step()
            if self.values.refusal:
                raise self.values.refusal

    def finish(self, steps: int, *, compiled: bool) -> RankCounts:
        sites: dict[Site, Counter[str]] = self._sites or {}
        self._sites = None
        gc.enable()
        totals = {name: sum(x[name] for x in sites.values()) / steps for name in COUNTED}
        return RankCounts(
            totals=totals | {PEAK_MEMORY: self._memory.peak_bytes},
            sites=list(_grouped(sites, self._memory.at_peak, steps)),
            activation_bytes=self._memory.activation_bytes,
            bytes_beside_activations=self._memory.bytes_beside_activations,
            unknown_reads=list(self.values.unknown_reads) if self.values else [],
            notes=[_UNSEEN_KERNELS] * (compiled and self._device == "cpu"),
        )

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._in_child or torch._C._get_dispatch_mode(_FAKE):
            return function(*arguments, **keywords)
        if any(not issubclass(torch.nn.Parameter, each) for each in types):
            return NotImplemented  # A subclass, such as DTensor, calls again with plain tensors.
        if torch.is_inference_mode_enabled() and function.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # Without autograd, nothing has yet broken `linear` into its parts.
                return function.decompose(*arguments, **keywords)
        call = Call(function, arguments, keywords)
        if self.values:
            self.values.check(call)
        with self._operator() as counts:
            call.run()
        if self.values:
            with self._operator():
                self.values.follow(call)
        on_device = any(x.device.type == self._device for x in [*call.inputs, *call.made])
        if on_device and not call.operator.is_view:
            if call.operator.works and self._sites is not None:
                counts.update(self._work(call))
            self._add(call.operator.name, counts, call.inputs, call.made)
        elif on_device and not in_backward():
            self._places.here()  # A view's backward pass may do work.
        return call.result

    def _work(self, call: Call) -> dict[str, int]:
        flops = call.flops()
        work = {FLOPS: flops, _HALF_FLOPS: flops and flops * (call.inputs[0].element_size() <= 2)}
        if self._device != "cpu" and any(x.is_cpu and x.numel() for x in call.inputs):
            # A scalar that is passed to a kernel makes no sync, and a copy to the host is a read.
            work[_UPLOADS] = int(not any(x.is_cpu for x in tensors(call.result)))
        if call.operator.is_collective:
            work[COLLECTIVE_BYTES] = call.collective_bytes()
        else:
            work[BYTES_MOVED] = call.bytes_moved()
        if not self._observed:
            reads = torch.Tag.data_dependent_output in call.operator.tags
            work[HOST_SYNCS if reads else KERNEL_LAUNCHES] = 1
        return work

    @contextmanager
    def _operator(self) -> Iterator[Counter[str]]:
        """Gather the launches and syncs of a block."""
        thread = threading.get_ident()
        counts = self._running[thread] = Counter()
        try:
            yield counts
        finally:
            self._running.pop(thread, None)

    def _add(self, name: str, counts: Counter[str], inputs: list[Any], made: list[Any]) -> None:
        site = Site(name, self._places.here())
        self._memory.follow(inputs, made, site, in_step=self._sites is not None)
        if self._sites is not None and counts.total():
            self._sites[site].update(counts)
            self._sites[site][_CALLS] += 1

    def _on_device(self, is_sync: bool, name: str) -> None:
        metric = HOST_SYNCS if is_sync else KERNEL_LAUNCHES
        if (counts := self._running.get(threading.get_ident())) is not None:
            counts[metric] += 1
        # Another thread's launches fall in whichever step they happen to.
        elif threading.current_thread() is threading.main_thread() or in_backward():
            if self.values and not (is_sync or name.startswith("Memcpy")):
                self.values.forget()
            with torch._C._DisableTorchDispatch():
                self._add(name, Counter({metric: 1}), [], [])

    def _wrap_generated_kernels(self) -> None:
        """torch.compile launches its Triton kernels past the dispatcher."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        run: Callable[..., Any] = CachingAutotuner.run

        def counted(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            with self._operator() as counts:
                result = run(kernel, *arguments, **keywords)
            given = list(tensors(arguments))
            counts[BYTES_MOVED] = sum(map(size_in_bytes, given))
            counts[KERNEL_LAUNCHES] = counts[KERNEL_LAUNCHES] or 1
            if self.values:
                self.values.forget()
            name = re.sub(r"_\d+$", "", kernel.inductor_meta.get("kernel_name", "triton"))
            with torch._C._DisableTorchDispatch():
                self._add(name, counts, given, [])
            return result

        CachingAutotuner.run = counted  # type: ignore[method-assign,assignment]


def _grouped(
    sites: dict[Site, Counter[str]], at_peak: Counter[Hashable], steps: int
) -> Iterator[SiteWork]:
    """Join the sites that differ only in a module's index."""
    owners = {site: size for site, size in at_peak.items() if isinstance(site, Site) and size}
    groups = defaultdict(list)
    for site in dict.fromkeys([*sites, *owners]):
        position, module, backward = site.place
        pattern = re.sub(r"\b\d+\b", "*", module)
        groups[site.operator, position and source_line(position), pattern, backward].append(site)
    for (operator, source, pattern, backward), members in groups.items():
        total = sum((sites.get(site, Counter()) for site in members), Counter[str]())
        counts = {name: total[name] / steps for name in COUNTED}
        counts[PEAK_MEMORY] = sum(owners.get(site, 0) for site in members)
        modules = {site.place.module for site in members}
        yield SiteWork(
            operator=operator,
            module=pattern if len(modules) > 1 else modules.pop(),
            source=source,
            backward=backward,
            half=2 * total[_HALF_FLOPS] > total[FLOPS],
            uploads=bool(total[_UPLOADS]),
            calls=total[_CALLS] / steps,
            counts={name: value for name, value in counts.items() if value},
        )
