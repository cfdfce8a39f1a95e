"""A `neuron` device in pure Python, whose tensors are CPU memory under another label."""

import ctypes
import types
from contextlib import nullcontext

import torch
import torch._dynamo
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_neuronx import runtime

_CPU, _EXTERNAL = 1, 12  # DLPack's device types; torch reads the second as PrivateUse1.
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten
_kept = []


def _relabel(tensor, kind):
    """The same memory on the other device. DLPack keeps its owner alive."""
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)
    device[:] = kind, 0
    return torch._C._from_dlpack(capsule)


def to_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == "neuron":
        return _relabel(value, _CPU)
    if isinstance(value, torch.device) and value.type == "neuron":
        return torch.device("cpu")
    return value


def _to_device(value):
    return _relabel(value, _EXTERNAL) if isinstance(value, torch.Tensor) else value


def _compute(op, *args, **kwargs):
    originals = {}

    def lower(value):
        host = to_host(value)
        if isinstance(host, torch.Tensor):
            if host is not value and not host.numel():
                host = torch.empty(host.shape, dtype=host.dtype)  # An `out` that may grow.
            originals[id(host)] = value, host
        return host

    def lift(value):
        if id(value) not in originals:
            made = _to_device(value)
            if isinstance(made, torch.Tensor):
                runtime.allocate(made.untyped_storage())
            return made
        original = originals[id(value)][0]
        if original.shape != value.shape:
            _adopt(original, _to_device(value))
        return original

    args, kwargs = tree_map(lower, (args, kwargs))
    name = op.name().partition(".")[0]
    runtime.submit(name, tuple(host.shape for _, host in originals.values()))
    if name == "aten::_local_scalar_dense":
        runtime.synchronize()
    return tree_map(lift, op(*args, **kwargs))


def _adopt(tensor, other):
    tensor.data = other
    return tensor


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tuple(tensor.shape):
        _adopt(tensor, _to_device(to_host(tensor).clone().resize_(size)))
    return tensor


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        runtime.synchronize()
    to_host(target).copy_(to_host(source))
    return target


class _Marker:
    """A stream or an event. There is one queue, so all work is in order."""

    def __init__(self, *arguments, **keywords):
        pass

    def record_event(self, event=None):
        return _Marker()

    wait_stream = wait_event = record = wait = __init__
    synchronize = runtime.synchronize


def _resize_storage(storage, size, usual=torch.UntypedStorage.resize_):
    """FSDP frees a storage, and takes it again. DLPack's can't be resized, so it is kept."""
    return storage if storage.device.type == "neuron" else usual(storage, size)


def install():
    torch.UntypedStorage.resize_ = _resize_storage
    module = types.ModuleType("torch.neuron")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        synchronize=runtime.synchronize,
        set_device=lambda device: None,
        Stream=_Marker,
        Event=_Marker,
        current_stream=_Marker,
        stream=nullcontext,
        memory=types.SimpleNamespace(
            memory_allocated=lambda: runtime.allocated, max_memory_allocated=lambda: runtime.peak
        ),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float32, torch.float16, torch.bfloat16],
    )
    _setup_privateuseone_for_python_backend("neuron", module)
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_compute, "PrivateUse1")
    for op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
        view = lambda *a, op=op.default: op.redispatch(_CPU_KEYS, *a)  # noqa: E731
        some.impl(op.default, view, "PrivateUse1")
    some.impl("_copy_from", _copy, "PrivateUse1")
    some.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")  # For FSDP.
    some.impl("resize_", _resize, "PrivateUse1")
    for op in (aten.convolution, aten.convolution_backward, aten.native_layer_norm):
        some.impl(op.default, lambda *a, op=op.default, **k: _compute(op, *a, **k), "PrivateUse1")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        # Or they would reach the fallback as `out=` calls, whose storage can't grow.
        if has(name, "CPU") and has(name, "CompositeExplicitAutogradNonFunctional"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            some.impl(op, lambda *a, op=op, **k: _compute(op, *a, **k), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _LOWERED:
        some.impl(name, _casting(name, None), "AutocastPrivateUse1")
    for name in _IN_FP32:
        some.impl(name, _casting(name, torch.float32), "AutocastPrivateUse1")
    _kept.extend([everything, some])
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    torch._dynamo.register_backend(lambda graph, inputs: aot_eager(graph, inputs), "neuron")


_LOWERED = ("linear", "matmul", "mm", "bmm", "addmm", "conv2d", "scaled_dot_product_attention")
_IN_FP32 = ("layer_norm", "cross_entropy_loss", "nll_loss", "mse_loss")


def _casting(name, dtype):
    def cast(value):
        wanted = dtype or torch.get_autocast_dtype("neuron")
        return value.to(wanted) if torch.is_tensor(value) and value.is_floating_point() else value

    def kernel(*args, **kwargs):
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return getattr(aten, name).default(*tree_map(cast, args), **tree_map(cast, kwargs))

    return kernel
