"""Puts each component of a pipeline on its device."""

import functools
import logging
from collections.abc import Callable

import accelerate
import diffusers
import torch

CPU = torch.device("cpu")
# In the order in which they are offloaded: a text encoder is large, and runs once for a request.
KINDS = ["text_encoder", "transformer", "vae", "other"]

log = logging.getLogger(__name__)


def place(
    pipeline: diffusers.DiffusionPipeline,
    device: torch.device,
    wishes: dict[str, str | None],
    offload_bytes: int,
) -> None:
    """`wishes` has cpu, gpu or None for each kind. At least `offload_bytes` stay off the GPU."""
    modules = {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}
    wished = {name: wishes.get(kind(name)) for name in modules}
    on_cpu = [name for name in modules if wished[name] == "cpu"]
    offload_bytes -= sum(size_bytes(modules[name]) for name in on_cpu)

    for name in sorted(modules, key=lambda name: KINDS.index(kind(name))):
        module, home = modules[name], CPU if name in on_cpu else device
        if wished[name] is None and offload_bytes > 0:
            offload_bytes -= size_bytes(module)
            accelerate.cpu_offload(module, device)
            log.info("%s is in host memory, and runs on %s a layer at a time", name, device)
        else:
            # A pipeline asks such hooks for its device, since offloaded weights have none.
            hook = accelerate.hooks.AlignDevicesHook(home)
            accelerate.hooks.add_hook_to_module(module.to(home), hook)
            log.info("%s is on %s", name, home)
        if on_cpu:
            # A pipeline assumes that all of its components share a device.
            for method in filter(functools.partial(hasattr, module), ["forward", "decode"]):
                setattr(module, method, across_devices(getattr(module, method), home))


def kind(name: str) -> str:
    """A pipeline may have several of a kind, such as text_encoder_2."""
    name = name.replace("unet", "transformer")
    return next((kind for kind in KINDS if name.startswith(kind)), "other")


def size_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def across_devices(method: Callable[..., object], home: torch.device) -> Callable[..., object]:
    """Takes the arguments to `home`, and the result back to where they were."""

    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        origin = accelerate.utils.find_device((args, kwargs))
        args, kwargs = accelerate.utils.send_to_device((args, kwargs), home)
        return accelerate.utils.send_to_device(method(*args, **kwargs), origin)

    return call
