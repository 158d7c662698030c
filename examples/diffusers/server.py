"""Serves a diffusers pipeline on loopback, as OpenAI's API for images and video."""

import argparse
import base64
import contextlib
import functools
import json
import logging
import select
import socket
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orders
from model import Abandoned, Model, as_failure
from orders import Failure
from videos import Videos

MAX_BODY_BYTES = 1 << 20
COMPONENTS = ["text_encoder", "transformer", "vae"]


class Handler(BaseHTTPRequestHandler):
    def __init__(
        self,
        model: Model,
        videos: Videos,
        connection: socket.socket,
        client: tuple[str, int],
        server: ThreadingHTTPServer,
    ) -> None:
        self.model, self.videos = model, videos
        super().__init__(connection, client, server)

    def answer(self) -> None:
        try:
            status, content = HTTPStatus.OK, self.route()
        except Abandoned:
            return
        except Exception as error:  # noqa: BLE001
            failure = as_failure(error)
            status, content = failure.status, {"error": failure.describe()}
        with contextlib.suppress(ConnectionError):
            self.reply(status, content)

    do_GET = do_POST = do_DELETE = answer

    def route(self) -> dict[str, object] | bytes:
        body = self.read_body()
        match [self.command, *self.path.split("/")[1:]]:
            case ["GET", "health"]:
                return {}
            case ["POST", "v1", "images", "generations"]:
                return self.make_images(orders.for_images(body))
            case ["POST", "v1", "videos"]:
                order = orders.for_video(body)
                self.model.check(order)
                return self.videos.create(order).describe()
            case ["GET", "v1", "videos", video_id]:
                return self.videos.find(video_id).describe()
            case ["GET", "v1", "videos", video_id, "content"]:
                return self.videos.find(video_id).content()
            case ["DELETE", "v1", "videos", video_id]:
                self.videos.delete(video_id)
                return {"id": video_id, "object": "video.deleted", "deleted": True}
        raise Failure("send a POST to /v1/images/generations or /v1/videos", HTTPStatus.NOT_FOUND)

    def make_images(self, order: orders.Order) -> dict[str, object]:
        self.model.check(order)
        images = self.model.images(order, self.stop_if_client_left)
        data = [{"b64_json": base64.b64encode(image).decode()} for image in images]
        return {
            "created": int(time.time()),
            "output_format": "png",
            "seed": order.seed,
            "data": data,
        }

    def stop_if_client_left(self, _percent: int) -> None:
        readable, _, _ = select.select([self.connection], [], [], 0)
        with contextlib.suppress(ConnectionError):
            if not readable or self.connection.recv(1, socket.MSG_PEEK):
                return
        raise Abandoned

    def read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            raise Failure(f"keep the body within {MAX_BODY_BYTES} bytes")
        return self.rfile.read(int(length))

    def reply(self, status: HTTPStatus, content: dict[str, object] | bytes) -> None:
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "video/mp4" if body is content else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Logs no requests, because polls would bury the useful lines."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder that has model_index.json")
    parser.add_argument("--name", default="diffusers", help="the model's name in replies")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--offload-gib", type=int, default=0, help="weights to keep off the GPU")
    for component in COMPONENTS:
        parser.add_argument(f"--{component.replace('_', '-')}", choices=["cpu", "gpu"])
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    wishes = {component: getattr(options, component) for component in COMPONENTS}
    model = Model(options.model, options.device, wishes, options.offload_gib << 30)
    handler = functools.partial(Handler, model, Videos(model, options.name))
    ThreadingHTTPServer(("127.0.0.1", options.port), handler).serve_forever()


if __name__ == "__main__":
    main()
