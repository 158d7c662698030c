"""Reads the body of a request. A field that would change the result is never ignored."""

import json
import re
import secrets
from dataclasses import dataclass
from http import HTTPStatus

MAX_PROMPT_CHARS = 32_000
MAX_SIDE = 4096
MAX_FRAMES = 1000
MAX_SEED = 2**53 - 1

COMMON = {"prompt", "size", "seed", "negative_prompt", "num_inference_steps", "guidance_scale"}
WITHOUT_EFFECT = {"model", "user"}
# OpenAI's options for an image, each with the one value that this server supports.
FIXED: dict[str, object] = {
    "background": "auto",
    "output_format": "png",
    "quality": "auto",
    "response_format": "b64_json",
    "stream": False,
}


class Failure(Exception):
    """An error that the client gets instead of a result."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status

    def describe(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": None, "code": self.status.name.lower()}


@dataclass(frozen=True)
class Order:
    prompt: str
    seed: int
    # Width and height. Default: the model's.
    size: tuple[int, int] | None
    # The pipeline's arguments, under diffusers' names.
    arguments: dict[str, object]
    # For a video.
    fps: int = 0


class Body:
    def __init__(self, text: bytes, own_fields: set[str]) -> None:
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise Failure("the body is not a JSON object: send one, with a prompt")
        self.fields: dict[str, object] = {k: v for k, v in parsed.items() if v is not None}
        known = COMMON | own_fields
        if unknown := sorted(self.fields.keys() - known - WITHOUT_EFFECT):
            choices = ", ".join(sorted(known))
            raise Failure(f"remove {unknown[0][:64]!r}: the fields are {choices}")

    def text(self, name: str) -> str | None:
        value = self.fields.get(name)
        if value is None:
            return None
        # JSON can hold a lone surrogate, which tokenizers reject.
        if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
            if len(value) <= MAX_PROMPT_CHARS:
                return value
            raise Failure(f"shorten {name} to {MAX_PROMPT_CHARS} characters")
        raise Failure(f"write {name} as a string of whole characters")

    def integer(self, name: str, least: int, most: int) -> int | None:
        value = self.fields.get(name)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        raise Failure(f"set {name} to a whole number from {least} to {most}, or leave it out")

    def number(self, name: str, most: int) -> float | None:
        value = self.fields.get(name)
        if value is None:
            return None
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= most:
            return float(value)
        raise Failure(f"set {name} to a number from 0 to {most}, or leave it out")

    def size(self) -> tuple[int, int] | None:
        size = self.text("size")
        if size is None or size == "auto":
            return None
        if sides := re.fullmatch("([0-9]{1,4})x([0-9]{1,4})", size):
            width, height = int(sides[1]), int(sides[2])
            if all(0 < side <= MAX_SIDE and side % 8 == 0 for side in (width, height)):
                return width, height
        raise Failure(f"write size like 1024x768, in multiples of 8 up to {MAX_SIDE}, or as auto")

    def order(self, own_arguments: dict[str, object], fps: int = 0) -> Order:
        prompt = self.text("prompt")
        if not prompt:
            raise Failure("add a prompt, which says what to show")
        seed, size = self.integer("seed", 0, MAX_SEED), self.size()
        arguments = own_arguments | {
            "width": size and size[0],
            "height": size and size[1],
            "negative_prompt": self.text("negative_prompt"),
            "num_inference_steps": self.integer("num_inference_steps", 1, 999),
            "guidance_scale": self.number("guidance_scale", 100),
        }
        given = {name: value for name, value in arguments.items() if value is not None}
        return Order(prompt, secrets.randbits(32) if seed is None else seed, size, given, fps)


def for_images(text: bytes) -> Order:
    body = Body(text, {"n", *FIXED})
    for name, served in FIXED.items():
        if body.fields.get(name, served) != served:
            raise Failure(f"set {name} to {json.dumps(served)}, or leave it out")
    return body.order({"num_images_per_prompt": body.integer("n", 1, 10)})


def for_video(text: bytes) -> Order:
    body = Body(text, {"seconds", "num_frames", "fps"})
    fps = body.integer("fps", 1, 60) or 16
    frames = body.integer("num_frames", 1, MAX_FRAMES)
    if (seconds := body.text("seconds")) is not None:
        if frames is not None:
            raise Failure("give either seconds or num_frames")
        most = (MAX_FRAMES - 1) // fps
        if not (re.fullmatch("[0-9]{1,3}", seconds) and 1 <= int(seconds) <= most):
            raise Failure(f'set seconds to a whole number in quotes, from "1" to "{most}"')
        # Video models make one frame, and then the rest in groups.
        frames = 1 + int(seconds) * fps
    return body.order({"num_frames": frames}, fps)
