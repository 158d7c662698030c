"""A diffusers pipeline, which works on one request at a time."""

import inspect
import io
import logging
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

import av
import diffusers
import PIL.Image
import torch
import transformers

import placement
from orders import Failure, Order

# A callback that gets the percentage of steps that are done. It may raise `Abandoned`.
Progress = Callable[[int], None]

log = logging.getLogger(__name__)


class Abandoned(Exception):
    """The client has stopped waiting for the result."""


@dataclass(frozen=True)
class Clip:
    mp4: bytes
    size: tuple[int, int]
    seconds: float


class Model:
    def __init__(
        self, folder: str, device: str, wishes: dict[str, str | None], offload_bytes: int
    ) -> None:
        for library in (diffusers, transformers):
            # These libraries' warnings can quote prompts.
            library.logging.set_verbosity_error()
            library.logging.disable_progress_bar()
        self.device = torch.device(device)
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder,
            torch_dtype=torch.bfloat16 if device == "cuda" else torch.float32,
            use_safetensors=True,
            local_files_only=True,
        )
        self.pipeline.set_progress_bar_config(disable=True)
        placement.place(self.pipeline, self.device, wishes, offload_bytes)
        self.parameters = inspect.signature(self.pipeline.__call__).parameters
        self.turn = threading.Lock()

    def check(self, order: Order) -> None:
        name, makes_video = type(self.pipeline).__name__, "num_frames" in self.parameters
        if makes_video != bool(order.fps):
            path = "/v1/videos" if makes_video else "/v1/images/generations"
            raise Failure(f"this model, a {name}, serves {path}: use that, or another model")
        if unknown := sorted(order.arguments.keys() - self.parameters.keys()):
            raise Failure(f"this model, a {name}, takes no {unknown[0]}: leave it out")

    def images(self, order: Order, progress: Progress) -> list[bytes]:
        return [png(image) for image in checked(self.run(order, progress).images, order)]

    def video(self, order: Order, progress: Progress) -> Clip:
        frames = checked(self.run(order, progress).frames[0], order)
        return Clip(mp4(frames, order.fps), frames[0].size, len(frames) / order.fps)

    def run(self, order: Order, progress: Progress) -> diffusers.utils.BaseOutput:
        def after_step(_: object, step: int, _timestep: object, tensors: object) -> object:
            steps = self.pipeline.num_timesteps
            log.info("step %d of %d", step + 1, steps)
            progress(100 * (step + 1) // steps)
            return tensors

        hooks = {"callback_on_step_end": after_step}
        with self.turn:
            progress(0)
            try:
                return self.pipeline(
                    prompt=order.prompt,
                    # The CPU's generator gives the same noise whatever the GPU.
                    generator=torch.Generator("cpu").manual_seed(order.seed),
                    output_type="pil",
                    **{name: hook for name, hook in hooks.items() if name in self.parameters},
                    **order.arguments,
                )
            except ValueError as error:
                raise Failure(f"the model refuses this request: {error}") from None
            finally:
                self.exit_if_poisoned()

    def exit_if_poisoned(self) -> None:
        """After some CUDA errors only a new process can use the GPU."""
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                log.critical("%s", error)
                os._exit(1)


def as_failure(error: Exception) -> Failure:
    """An error's text may quote a prompt, so only the client gets it."""
    if isinstance(error, Failure):
        return error
    name = type(error).__name__
    log.error("%s at\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(f"{name}: {error}", HTTPStatus.INTERNAL_SERVER_ERROR)


def checked(images: list[PIL.Image.Image], order: Order) -> list[PIL.Image.Image]:
    """Some pipelines silently round the requested size."""
    if order.size not in (None, images[0].size):
        width, height = images[0].size
        raise Failure(f"this model cannot make that size: the nearest is {width}x{height}")
    return images


def png(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def mp4(frames: list[PIL.Image.Image], fps: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "18"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()
