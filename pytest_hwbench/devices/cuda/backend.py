"""Training on NVIDIA GPUs."""

import ctypes
import itertools
import os
import re
import threading
import time
from collections.abc import Callable
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.registry.devices import CONTEXT_BYTES
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.batches import map_tensors
from pytest_hwbench.worker.protocol import SIMULATED_GPUS, Job

_SHORT_QUEUE_SECONDS = 2e-4
_QUEUE_SAMPLE_SECONDS = 1e-3


class CudaBackend(Backend):
    """One GPU, timed with CUDA events."""

    process_group = "nccl"
    has_device_clock = True
    profiles_kernels = True
    settings = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",)

    def __init__(self, job: Job) -> None:
        if not torch.cuda.is_available():
            cause = (
                f"is built for CUDA {torch.version.cuda}: check that the driver supports that"
                if torch.version.cuda
                else "is a CPU build: install a CUDA build"
            )
            raise HwbenchError(f"torch can't use the GPU. torch {torch.__version__} {cause}")
        self.device = torch.device("cuda", job.case.local_rank)
        # A simulated card needs no kernels, so it can be one that this build has dropped.
        self._simulated = SIMULATED_GPUS in os.environ
        self._precision = precision = job.case.precision
        if job.command:
            return  # A script makes its own settings, some of them before CUDA starts.
        self.attach()
        if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise HwbenchError(f"{torch.cuda.get_device_name()} can only emulate bf16")
        # cuDNN uses TF32 unless told not to, which would make fp32 and tf32 the same case.
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.benchmark = True

    def attach(self) -> None:
        try:
            torch.cuda.set_device(self.device)
        except RuntimeError as error:
            raise HwbenchError(f"torch can't use the GPU: {error}") from None
        if not self._simulated:
            check_kernels(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())

    def join_group(self, store_url: str, rank: int, world_size: int) -> None:
        torch.distributed.init_process_group(
            self.process_group, store_url, rank=rank, world_size=world_size, device_id=self.device
        )

    def move(self, batch: Any) -> Any:
        return map_tensors(self._upload, batch)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        # From pageable memory the copy would wait for the device to finish the last step.
        if tensor.is_cpu and not tensor.is_pinned():
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end)) / 1000

    def wait(self) -> None:
        torch.cuda.synchronize()

    def watch_queue(self) -> Callable[[], float | None]:
        """A thread puts events in the queue, and sees whether each is reached almost at once."""
        stream, over = torch.cuda.current_stream(), threading.Event()
        reached: list[bool] = []
        times = [time.perf_counter()]

        def sample() -> None:
            with torch.cuda.device(self.device):
                event = torch.cuda.Event()
                while not over.wait(_QUEUE_SAMPLE_SECONDS):
                    event.record(stream)
                    time.sleep(_SHORT_QUEUE_SECONDS)
                    reached.append(event.query())
                    times.append(time.perf_counter())

        def finish() -> float | None:
            over.set()
            thread.join()
            # Samples are further apart while the training holds the interpreter's lock.
            gaps = [end - start for start, end in itertools.pairwise(times)]
            return fmean(reached, gaps) if reached else None

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        return finish

    def observe(self, tell: Callable[[bool, str], None]) -> bool:
        if self._simulated:
            kind = ctypes.CFUNCTYPE(None, ctypes.c_bool, ctypes.c_char_p)
            self._observer = kind(lambda is_sync, name: tell(is_sync, name.decode()))
            self._simulator = ctypes.CDLL(None)
            self._simulator.hwbench_observe(self._observer)
        return self._simulated

    def note_operator(self, name: str) -> None:
        self._simulator.hwbench_note_operator(name.encode())

    def hide_values(self, hides: bool) -> None:
        self._simulator.hwbench_hide_kept_bytes(hides)

    @cached_property
    def has_tf32(self) -> bool:  # type: ignore[override]
        is_allowed = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return is_allowed and torch.cuda.get_device_capability() >= (8, 0)

    def tensor_bytes(self) -> tuple[int, int]:
        """As they were asked for. The size of the block that each got depends on the past."""
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        return requested["current"], requested["peak"]

    def notes(self) -> list[str]:
        if self._precision not in ("fp32", "tf32") or self.ran_in not in (None, "fp32"):
            return []
        settings: dict[str, Any] = {
            "matrix products": torch.backends.cuda.matmul,
            "convolutions": getattr(torch.backends.cudnn, "conv"),  # noqa: B009 - it has no stub
        }
        if not self.has_convolutions:
            del settings["convolutions"]
        actual = {
            name: "tf32" if self.has_tf32 and setting.fp32_precision == "tf32" else "fp32"
            for name, setting in settings.items()
        }
        return [
            f"this case is labelled {self._precision}, and its {name} run in {precision}"
            for name, precision in actual.items()
            if precision != self._precision
        ]

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def device_memory_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    def held_bytes(self) -> int:
        contexts = 2 if torch.distributed.is_initialized() else 1
        return torch.cuda.max_memory_reserved() + contexts * CONTEXT_BYTES

    def follow_allocations(self) -> None:
        # Not at once, since a script may make settings before CUDA starts.
        torch.cuda._lazy_call(
            lambda: torch.cuda.memory._record_memory_history("state", "state", "python")
        )

    def take_allocations(self) -> list[tuple[list[tuple[str, int]], int]]:
        segments = torch.cuda.memory._snapshot()["segments"]
        torch.cuda.memory._record_memory_history(None)
        return [
            ([(frame["filename"], frame["line"]) for frame in block["frames"]], block["size"])
            for segment in segments
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        ]

    def forget_autotuning(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def versions(self) -> dict[str, str]:
        cudnn = "simulated" if self._simulated else torch.backends.cudnn.version()
        return {"cuda": str(torch.version.cuda), "cudnn": str(cudnn)}


def torch_problems(gpus: list[dict[str, Any]]) -> list[str]:
    """Why this build of torch can't use some cards. No device is opened."""
    cuda, problems = torch.version.cuda, []
    if not (gpus and cuda):
        return [f"torch {torch.__version__} is a CPU build; install a CUDA build"] if gpus else []
    for major, minor in sorted({tuple(gpu["capability"]) for gpu in gpus}):
        try:
            # Not get_arch_list(), which is empty unless a device opens.
            check_kernels((major, minor), (torch._C._cuda_getArchFlags() or "").split())
        except HwbenchError as error:
            problems.append(str(error))
    if (newest := gpus[0]["newest_cuda"]) and int(cuda.partition(".")[0]) > newest:
        cure = f"upgrade the driver, or install a CUDA {newest} build"
        problems.append(f"torch is built for CUDA {cuda}, too new for the driver; {cure}")
    return problems


def check_kernels(capability: tuple[int, int], architectures: list[str]) -> None:
    """Refuse a torch build that has no kernels for a card, and name the cure."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        built = (int(major), int(minor))
        # Machine code runs on later cards of its own generation; PTX runs on any later card.
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return
    cure = (
        "install a CUDA 12.6 build: "
        "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
        if capability < (7, 5)
        else "install a build for a newer CUDA"
    )
    raise HwbenchError(
        f"torch {torch.__version__} has no kernels for this card (sm_{capability[0]}"
        f"{capability[1]}; it has {', '.join(architectures)}); {cure}"
    )
