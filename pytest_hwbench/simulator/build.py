"""Compiling the simulator's C libraries for the torch that is installed, once."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.simulator import stubs

_SOURCE = Path(__file__).parent / "src"
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-pthread", "-D_GNU_SOURCE", f"-I{_SOURCE}")
_HEADERS = (
    "cuda_runtime_api.h",
    "crt/host_defines.h",
    "cublasLt.h",
    "nccl.h",
    "nvrtc.h",
    "cupti.h",
    *stubs.HEADERS,
)
_VENDOR_CALL = r"\b(?:_*cuda|cu|cublas|cudnn|cupti|cusolver|cusparse|cufft|nccl)[A-Z]\w+"
# The real libraries answer these with no driver.
_PASSED_ON = {"cudaGetErrorName", "cudaGetErrorString", "cuptiGetResultString"}
_PASSED_ON |= {"cusparseGetErrorString"}
_TRITON_CALLS = {"cuCtxGetLimit", "cuCtxSetLimit", "cuPointerGetAttributes"}


def nvml_library(*, old: bool = False) -> Path:
    """Return the simulated `libnvidia-ml.so.1`. It needs a compiler, and no torch."""
    sources = [_SOURCE / "cards.c", _SOURCE / "nvml.c"]

    def make(library: Path) -> None:
        _link(library, *sources, *["-DOLD_NVML"] * old)

    return _cached("libnvidia-ml.so.1", [str(old)], make)


def cuda_library() -> Path:
    """Return the library that stands in for the driver, and for the libraries that torch links."""
    libraries, includes = _torch_libraries(), _include_folders()
    sources = sorted(set(_SOURCE.glob("*.c")) - {_SOURCE / "nvml.c", _SOURCE / "nvrtc.c"})

    def make(library: Path) -> None:
        folder = library.parent
        # cuda_fp16.h includes this C++ header, which no wheel of torch's brings and C never uses.
        (folder / "nv").mkdir()
        (folder / "nv/target").touch()
        searched = [f"-isystem{each}" for each in [*includes, folder]]
        _compile(folder, "-c", *searched, *sources)
        objects = sorted(folder.glob("*.o"))
        wanted = _symbols("--dynamic", "--undefined-only", *libraries) | _TRITON_CALLS
        missing = sorted(wanted - _symbols("--defined-only", *objects) - _PASSED_ON)
        rest = folder / "stubs.c"
        rest.write_text("".join(f"#include <{name}>\n" for name in stubs.HEADERS))
        rest.write_text(stubs.stubs(missing, _compile(folder, "-E", "-P", *searched, rest)))
        _link(library, *objects, rest, "-ldl", "-lm")

    versions = [f"{path.resolve()} {path.stat().st_mtime_ns}" for path in [*libraries, *includes]]
    return _cached("libcuda.so.1", versions, make)


def nvrtc_library() -> Path:
    """Return the simulated NVRTC, under the name by which torch links the real one."""
    includes = _include_folders()
    name = _linked_name("libnvrtc.so")

    def make(library: Path) -> None:
        versions = library.with_name("versions")
        versions.write_text(f"{name} {{ global: *; }};")
        flags = [f"-Wl,--version-script={versions}", *(f"-isystem{each}" for each in includes)]
        _link(library, _SOURCE / "nvrtc.c", *flags)

    return _cached(name, list(map(str, includes)), make)


def _linked_name(stem: str) -> str:
    found = (x for root in _package_folders("nvidia") for x in sorted(root.glob(f"*/lib/{stem}.*")))
    return next((path.name for path in found), stem)


def _cached(name: str, inputs: Iterable[str], make: Callable[[Path], None]) -> Path:
    """Each build has a folder of its own, which is named after all that went into it."""
    sources = [Path(__file__), Path(stubs.__file__), *sorted(_SOURCE.iterdir())]
    texts = [*inputs, *(path.read_text() for path in sources)]
    digest = hashlib.sha256("\0".join([name, *texts]).encode()).hexdigest()[:16]
    library = cache_folder() / "simulator" / digest / name
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{library}.lock"):
            if not library.exists():
                with scratch_folder("build-", library.parent) as drafts:
                    make(drafts / name)
                    (drafts / name).replace(library)
    except OSError as error:
        raise HwbenchError(f"can't build the simulated GPU in {library.parent}: {error}") from error
    return library


def _torch_libraries() -> list[Path]:
    folder = _package_folders("torch")
    if not folder:
        raise HwbenchError(
            "the simulated GPU needs torch: pytest-hwbench's `torch` extra brings it"
        )
    libraries = folder[0] / "lib"
    if not (libraries / "libtorch_cuda.so").exists():
        raise HwbenchError(
            f"the simulated GPU runs torch's CUDA code, and the torch in {folder[0]} is a CPU "
            "build: install a CUDA build, such as the default one from PyPI"
        )
    return sorted(libraries.glob("lib*.so"))


def _include_folders() -> list[Path]:
    """NVIDIA's wheels have the headers of torch's own CUDA, but for `crt/`, which Triton has."""
    folders = [
        *(each for root in _package_folders("nvidia") for each in sorted(root.glob("*/include"))),
        *(root / "backends/nvidia/include" for root in _package_folders("triton")),
    ]
    if lacking := [name for name in _HEADERS if not any((x / name).exists() for x in folders)]:
        raise HwbenchError(
            f"the simulated GPU needs {', '.join(lacking)}. They come with the `nvidia-*` and "
            "`triton` packages that pip installs with a CUDA build of torch"
        )
    return folders


def _package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or ()]


def _link(library: Path, *arguments: str | Path) -> None:
    # -Bsymbolic keeps each library's calls to cards.c within itself.
    names = f"-Wl,-soname,{library.name},-Bsymbolic"
    _compile(library.parent, "-shared", names, "-o", library, *arguments)


def _compile(folder: Path, *arguments: str | Path) -> str:
    return _run([*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *arguments], folder)


def _symbols(*arguments: str | Path) -> set[str]:
    return set(re.findall(_VENDOR_CALL, _run(["nm", *arguments])))


def _run(command: list[str | Path], folder: Path | None = None) -> str:
    if not shutil.which(command[0]):
        raise HwbenchError(
            f"the simulated GPU is built from C on first use, and `{command[0]}` is not installed: "
            "install a C compiler and binutils (`apt install gcc`), or name a compiler in CC"
        )
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise HwbenchError(f"the simulated GPU could not be built:\n{done.stderr.strip()[-4000:]}")
    return done.stdout
