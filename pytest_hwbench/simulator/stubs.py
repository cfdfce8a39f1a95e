"""C source for the calls that torch could make, and that the simulator's own files lack.

Most calls of NVIDIA's mathematical libraries only make a handle, set an option, ask how much
workspace is needed, or compute on the card. A call's name and prototype say which.
"""

import re
from collections.abc import Iterable

HEADERS = ("cublas_v2.h", "cudnn.h", "cufftXt.h", "cusolverDn.h", "cusparse.h")

_LIBRARIES = ("cublas", "cudnn", "cufft", "cusolver", "cusparse")
_ASKS_FOR_A_SIZE = "[bB]ufferSize|WorkspaceSize|StatesSize|MakePlan"
_LAUNCHES_NOTHING = f"{_ASKS_FOR_A_SIZE}|[cC]reate|[dD]estroy|Set|Restore"
# The host goes on from their answers, such as a sparse result's size, which can't be known.
_ANSWERS = "Get|Find|Nnz|SpGEMM|zeroPivot|[cs]Lt"
_SIZE = r"size_t\s*\*\s*\w*|int\s*\*\s*[lL]work"
_HANDLE = r"(cu\w+|\w+Info_t)\s*\*\s*\w*"


def stubs(names: Iterable[str], headers: str) -> str:
    """`headers` is the text of `HEADERS`, as the preprocessor leaves it."""
    prototypes = dict(re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", headers))
    functions = [_stub(name, prototypes.get(name)) for name in names]
    return "\n".join(['#include "stubs.h"', *functions, ""])


def _stub(name: str, prototype: str | None) -> str:
    answers = re.search(_ANSWERS, name) and not re.search(_ASKS_FOR_A_SIZE, name)
    if prototype is None or not name.startswith(_LIBRARIES) or answers or "SpGEMM" in name:
        return f"UNSUPPORTED({name})"
    # Floating-point values go in registers of their own, so the others keep their places.
    words = [x.strip() for x in prototype.split(",")]
    parameters = [x for x in words if not re.fullmatch(r"(const )?(float|double)(\s+\w+)?", x)]
    body = [
        f"*({x.partition('*')[0]} *)p{index} = 0;"
        for index, x in enumerate(parameters)
        if re.fullmatch(_SIZE, x)
    ]
    if "create" in name.lower():
        handles = [index for index, x in enumerate(parameters) if re.fullmatch(_HANDLE, x)]
        body += [f"*({'int' if 'cufft' in name else 'long'} *)p{x} = 1;" for x in handles[:1]]
    result = "0" if re.search(_LAUNCHES_NOTHING, name) else "launch_stub(__func__)"
    listed = ", ".join(f"void *p{index}" for index in range(len(parameters)))
    return f"int {name}({listed}) {{ {' '.join(body)} return {result}; }}"
