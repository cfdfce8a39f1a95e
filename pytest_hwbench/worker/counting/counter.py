"""The dispatch mode that counts each operator's work."""

import faulthandler
import gc
import os
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_hwbench.precisions import FLOP_WEIGHTS
from pytest_hwbench.registry.metrics import (
    BYTES_MOVED,
    COLLECTIVE_BYTES,
    FLOPS,
    HOST_SYNCS,
    KERNEL_LAUNCHES,
    PAGEABLE_BYTES,
    PEAK_MEMORY,
    WEIGHTED_FLOPS,
)
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.counting import arithmetic
from pytest_hwbench.worker.counting.kernels import Kernel, kernels, precision_of
from pytest_hwbench.worker.counting.memory import Memory
from pytest_hwbench.worker.counting.operators import Call, size_in_bytes, tensors
from pytest_hwbench.worker.counting.places import Places, in_backward
from pytest_hwbench.worker.counting.tally import CALLS, UPLOADS, Site, Tally
from pytest_hwbench.worker.counting.values import Values
from pytest_hwbench.worker.protocol import Job, RankCounts

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNSEEN_KERNELS = "on a CPU, the kernels that torch.compile generates are not counted"
_UNKNOWN_LENGTHS = "attention's lengths follow from the model, so each is taken as the longest"
_UNSUPPORTED = "unsupported "
"""The simulated card reports a call that it lacks as a launch whose name starts so."""


@dataclass
class _Running:
    """What one call of an operator has done so far."""

    name: str
    counts: Counter[str] = field(default_factory=Counter)
    launched: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    precision: str | None = None
    has_rule: bool = True


class WorkCounter(TorchDispatchMode):
    """Sees every operator from its making until the rank ends, and counts when told to."""

    supports_higher_order_operators = True

    def __init__(self, job: Job, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend, self._device = backend, backend.device.type
        self._places = Places()
        self._memory = Memory(backend)
        self.values: Values | None = None
        if job.simulated:
            self.values = Values(backend, self._places, self._operator, others=job.other_values)
            faulthandler.enable(sys.__stderr__ or 2)
        self._steps: Tally | None = None
        self._graph: Tally | None = None
        """While a CUDA graph is being captured, it takes the work."""
        self._running: defaultdict[int, list[_Running]] = defaultdict(list)
        """By thread, the operators that it is in, outermost first."""
        self._in_child = False
        self._observed = backend.observe(self._on_device)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_in_child", True))
        if backend.profiles_kernels:
            self._wrap_generated_kernels()
            self._wrap_graphs()
        if backend.profiles_kernels and find_spec("triton"):
            self._wrap_written_kernels()
        self.__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def _tally(self) -> Tally | None:
        return self._graph or self._steps

    def count_in_fork(self) -> None:
        """A fork's operators are passed over, as a loader's are, unless it proves to be a rank."""
        self._in_child = False

    def begin(self) -> None:
        # Otherwise the peak would depend on when the collector happens to run.
        gc.disable()
        gc.collect()
        self._memory.begin()
        self._steps = Tally()

    def end_step(self) -> None:
        self._places.end_step()
        if self._steps:
            gc.collect(0)
        if self.values:
            self.values.end_step()
            if self.values.refusal:
                raise self.values.refusal

    def finish(self, steps: int, *, compiled: bool) -> RankCounts:
        tally, self._steps = self._steps or Tally(), None
        gc.enable()
        notes = [_UNSEEN_KERNELS] * (compiled and self._device == "cpu")
        return RankCounts(
            totals=tally.totals(steps) | {PEAK_MEMORY: self._memory.peak_bytes},
            sites=list(tally.by_line(self._memory.at_peak, steps)),
            kernels=list(tally.by_kernel(steps)),
            not_counted=sorted(tally.not_counted),
            activation_bytes=self._memory.activation_bytes,
            bytes_beside_activations=self._memory.bytes_beside_activations,
            unknown_reads=list(self.values.unknown_reads) if self.values else [],
            notes=[*notes, *(self.values.assumptions if self.values else ())],
        )

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._in_child or torch._C._get_dispatch_mode(_FAKE):
            return function(*arguments, **keywords)
        if any(not issubclass(torch.nn.Parameter, each) for each in types):
            return NotImplemented  # A subclass, such as DTensor, calls again with plain tensors.
        lacks_autograd = torch.is_inference_mode_enabled() or self._running[threading.get_ident()]
        if lacks_autograd and function.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # Without autograd, nothing has yet broken `linear` into its parts.
                return function.decompose(*arguments, **keywords)
        call = Call(function, arguments, keywords)
        on_device = any(x.device.type == self._device for x in call.inputs)
        with self._operator(call.operator.name) as running:
            if on_device and call.operator.is_foreign and not arithmetic.has_formula(call):
                self._look_inside(call, running)
                return call.result
            self._run(call, running)
        on_device = on_device or any(x.device.type == self._device for x in call.made)
        if on_device and not call.operator.is_view:
            if call.operator.works:
                self._count(call, running)
            self._add(running, call.inputs, call.made)
        elif on_device and not in_backward():
            self._places.here()  # A view's backward pass may do work.
        return call.result

    def _run(self, call: Call, running: _Running) -> None:
        if not self.values:
            call.run()
            return
        self._backend.note_operator(running.name)
        try:
            sizes_read = self.values.run(call)
        finally:
            for name in running.launched:
                if name.startswith(_UNSUPPORTED):
                    self.values.refuse(
                        f"calls {running.name}, and the simulated GPU lacks its "
                        f"{name.removeprefix(_UNSUPPORTED)}. Count it on the CPU, or time it"
                    )
        running.counts.update({HOST_SYNCS: sizes_read, KERNEL_LAUNCHES: sizes_read})

    def _look_inside(self, call: Call, running: _Running) -> None:
        """Another library's operator may be made of torch's, and may have kernels of its own."""
        tally = self._tally
        before = tally.kernels.total() if tally else 0
        backend = getattr(torch._C.DispatchKey, self._device.upper())
        with self:
            keys = torch._C.DispatchKeySet(backend)
            call.finish(call.function.redispatch(keys, *call.arguments, **call.keywords))
        if running.launched or (tally and tally.kernels.total() == before):
            if self.values:
                self.values.known.forget([*call.written, *call.made])
            self._count(call, running)
        self._add(running, call.inputs, call.made)

    def _count(self, call: Call, running: _Running) -> None:
        """Before the counted steps, only a product's precision is needed, to name its site."""
        counts = running.counts
        with self._operator():
            products = arithmetic.products(call, self._read)
        precision = precision_of(call.factor, running.name) if products else ""
        self._count_arithmetic(running, products, precision)
        if not self._tally:
            return
        moved, uploaded = call.bytes_moved(), call.uploaded()
        running.kernels += kernels(call, products or [], precision, moved)
        counts[UPLOADS] = len(uploaded)
        counts[PAGEABLE_BYTES] = sum(size_in_bytes(x) for x in uploaded if not x.is_pinned())
        if call.operator.is_collective:
            counts[COLLECTIVE_BYTES] = call.collective_bytes()
        else:
            counts[BYTES_MOVED] = moved
        if not self._observed:
            reads = torch.Tag.data_dependent_output in call.operator.tags
            counts[HOST_SYNCS if reads else KERNEL_LAUNCHES] = 1

    def _count_arithmetic(
        self, running: _Running, products: Sequence[arithmetic.Product] | None, precision: str
    ) -> None:
        running.has_rule = bool(products) or (products == [] and "gemm" not in running.launched)
        if products:
            is_fp32 = precision == "tf32" and not self._backend.has_tf32
            running.precision = "fp32" if is_fp32 else precision
            flops = running.counts[FLOPS] = sum(each.flops for each in products)
            running.counts[WEIGHTED_FLOPS] = round(flops * FLOP_WEIGHTS[running.precision])

    def _read(self, tensor: Tensor) -> Tensor | None:
        if not self.values:
            return tensor.cpu()
        if tensor not in self.values.known:
            self.values.assumptions[_UNKNOWN_LENGTHS] = None
        return self.values.known.get(tensor)

    @contextmanager
    def _operator(self, name: str = "") -> Iterator[_Running]:
        """Gather the launches and syncs of a block. One inside another goes by the outer name."""
        stack = self._running[threading.get_ident()]
        stack.append(_Running(stack[0].name if stack else name))
        try:
            yield stack[-1]
        finally:
            stack.pop()

    def _add(self, running: _Running, inputs: list[Tensor], made: list[Tensor]) -> None:
        site, tally = Site(running.name, self._places.here(), running.precision), self._tally
        self._memory.follow(inputs, made, site, in_step=tally is not None)
        if tally and running.counts.total():
            tally.sites[site].update(running.counts)
            tally.sites[site][CALLS] += 1
            tally.kernels.update(running.kernels)
            if not running.has_rule:
                tally.not_counted[running.name] = None

    def _on_device(self, is_sync: bool, name: str) -> None:
        metric = HOST_SYNCS if is_sync else KERNEL_LAUNCHES
        if stack := self._running.get(threading.get_ident()):
            stack[-1].counts[metric] += 1
            stack[-1].launched += [] if is_sync else [name]
        # Another thread's launches fall in whichever step they happen to.
        elif threading.current_thread() is threading.main_thread() or in_backward():
            is_kernel = not (is_sync or name.startswith(("Memcpy", "Memset")))
            if self.values and not (is_sync or name.startswith("Memcpy")):
                self.values.known.forget()
            has_rule = not is_kernel or name == "cudaGraphLaunch"
            with torch._C._DisableTorchDispatch():
                self._add(_Running(name, Counter({metric: 1}), has_rule=has_rule), [], [])

    def _wrap_generated_kernels(self) -> None:
        """torch.compile launches its Triton kernels past the dispatcher."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        run: Callable[..., Any] = CachingAutotuner.run

        def counted(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            name = re.sub(r"_\d+$", "", kernel.inductor_meta.get("kernel_name", "triton"))
            with self._operator(name) as running:
                result = run(kernel, *arguments, **keywords)
            with torch._C._DisableTorchDispatch():
                self._count_generated(running, dict(zip(kernel.fn.arg_names, arguments)))  # noqa: B905
            return result

        CachingAutotuner.run = counted  # type: ignore[method-assign,assignment]

    def _count_generated(self, running: _Running, named: dict[str, Any]) -> None:
        given = list(tensors(named.values()))
        moved = running.counts[BYTES_MOVED] = sum(map(size_in_bytes, given))
        running.counts[KERNEL_LAUNCHES] = running.counts[KERNEL_LAUNCHES] or 1
        products = arithmetic.in_generated_kernel(running.name, named)
        kind = products[0].kind if products else ""
        precision = precision_of(given[0], kind) if products else ""
        self._count_arithmetic(running, products, precision)
        running.kernels += [
            Kernel(kind, moved, x.flops, precision, x.shape) for x in products or ()
        ]
        running.kernels += [] if products else [Kernel("generated", moved)]
        if self.values:
            written = [x for key, x in named.items() if not key.startswith("in_ptr")]
            self.values.known.forget(list(tensors(written)))
        self._add(running, given, [])

    def _wrap_written_kernels(self) -> None:
        """A library's own Triton kernel can change only the tensors that it is given."""
        from triton.runtime.jit import JITFunction

        run: Callable[..., Any] = JITFunction.run

        def counted(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            with self._operator(kernel.__name__) as running:
                result = run(kernel, *arguments, **keywords)
            running.has_rule = False
            with torch._C._DisableTorchDispatch():
                given = list(tensors([*arguments, *keywords.values()]))
                if self.values:
                    self.values.known.forget(given)
                self._add(running, given, [])
            return result

        JITFunction.run = counted

    def _wrap_graphs(self) -> None:
        """A graph's operators are dispatched as it is captured, and run when it is replayed."""
        graphs = torch.cuda.CUDAGraph
        begin, end, replay = graphs.capture_begin, graphs.capture_end, graphs.replay

        def begin_capture(graph: Any, *arguments: Any, **keywords: Any) -> None:
            begin(graph, *arguments, **keywords)
            self._graph = graph.hwbench_work = Tally()

        def end_capture(graph: Any) -> None:
            self._graph = None
            end(graph)

        def counted_replay(graph: Any) -> None:
            replay(graph)
            if self._steps and hasattr(graph, "hwbench_work"):
                self._steps.add_replay(graph.hwbench_work)
            elif self._steps:
                self._steps.not_counted["a CUDA graph"] = None

        for name, wrapper in [
            ("capture_begin", begin_capture),
            ("capture_end", end_capture),
            ("replay", counted_replay),
        ]:
            setattr(graphs, name, wrapper)
