"""Starting weights that are the same on every rank and under every layout."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pytest_hwbench.errors import HwbenchError


class MetaInitializer:
    """Gives values to a model's meta tensors. Make it before the model is sharded or wrapped."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {name for name, tensor in _named_tensors(model) if tensor.is_meta}
        self._unsharded = copy.deepcopy(model) if self._names else nn.Module()

    def fill(
        self,
        seed: int,
        device: torch.device,
        after: Callable[[nn.Parameter], object] = lambda parameter: None,
    ) -> None:
        """Every rank draws one whole module at a time, and keeps its own piece of it."""
        if not self._names:
            return
        targets = dict(_named_tensors(self._model))
        on_gpu = device.type == "cuda"
        with torch.no_grad(), torch.random.fork_rng([device] if on_gpu else []):
            torch.manual_seed(seed)
            for name, whole in self._draw(device if on_gpu else torch.device("cpu")):
                target = targets[name]
                _keep_piece(target, whole.to(device))
                if isinstance(target, nn.Parameter):
                    after(target)

    def _draw(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self._unsharded.named_modules():
            # A tied parameter is listed once, under its first owner.
            if not any(name in self._names for name, _ in _named_tensors(module, path, False)):
                continue
            module.to_empty(device=device, recurse=False)
            _reset(module, path)
            for name, tensor in _named_tensors(module, path, False):
                if name in self._names:
                    if tensor.is_floating_point() and tensor.sum().isnan():
                        raise HwbenchError(f"reset_parameters() gives {name} no value")
                    yield name, tensor.detach()
            module.to_empty(device="meta", recurse=False)


def moved(model: nn.Module, device: torch.device) -> nn.Module:
    """On Trainium, each use of a shared parameter may get its own copy, so tie them again."""
    first_names: dict[int, str] = {}
    owners = {
        name: first_names.setdefault(id(parameter), name)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    model.to(device)
    for name, owner in owners.items():
        if name != owner:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter(owner))
    return model


def copy_from_first_rank(model: nn.Module, device: torch.device) -> None:
    """Data-parallel ranks are seeded differently, so the models that they built differ."""
    for _, tensor in _named_tensors(model):
        if not tensor.is_meta:
            shared = tensor.detach().to(device).contiguous()
            torch.distributed.broadcast(shared, src=0)
            tensor.detach().copy_(shared)


def _named_tensors(
    module: nn.Module, path: str = "", recurse: bool = True
) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(path, recurse), *module.named_buffers(path, recurse)]


def _reset(module: nn.Module, path: str) -> None:
    # nn.MultiheadAttention has the second name.
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is None:
        raise HwbenchError(
            f"{path or 'the model'} ({type(module).__name__}) is on the meta device, and has no "
            "reset_parameters() to give its own parameters and buffers their values"
        )
    for _, tensor in _named_tensors(module, recurse=False):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    reset()


def _keep_piece(target: torch.Tensor, whole: torch.Tensor) -> None:
    piece = whole
    if isinstance(target, DTensor):
        mesh, placements = target.device_mesh, target.placements
        # Without a copy, a piece may be a view that keeps the whole alive.
        piece = distribute_tensor(whole, mesh, placements, src_data_rank=None).clone()
    if isinstance(target, nn.Parameter):
        piece = nn.Parameter(piece, target.requires_grad)
    torch.utils.swap_tensors(target, piece)  # Ties and the engines' references stay valid.
