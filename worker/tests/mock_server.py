"""A server of OpenAI's protocol that misbehaves as its prompts ask. Real engines run on kind."""

import base64
import contextlib
import json
import os
import select
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path

PORT, MODEL, NOTES = int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
FOREVER = threading.Event()
# The first requests wait for each other, so that a test can count on their being in flight together.
GATHERED = threading.Barrier(int(os.environ.get("GATHER", "1")))
CAPACITY = threading.Semaphore(int(os.environ.get("CAPACITY", "1000")))
# With SECONDS_EACH, requests wait in a queue and are run one at a time.
QUEUE = ThreadPoolExecutor(1)


def is_first(event: str) -> bool:
    """Whether it has yet to happen, in this process or an earlier one."""
    try:
        (NOTES / event).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Gpus:
    """Takes memory on the GPUs of the NVML mock, by rewriting its file."""

    def __init__(self) -> None:
        uuids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self.held = {uuid: 0 for uuid in uuids if uuid}

    def hold(self, mebibytes: str) -> None:
        """Takes a figure for each GPU, or one for all."""
        if not self.held:
            return
        config = Path(os.environ["NVML_MOCK_CONFIG"])
        lines = {line.split()[1]: line.split() for line in config.read_text().splitlines()}
        figures = cycle(mebibytes.split(","))
        wanted = {uuid: int(next(figures)) << 20 for uuid in self.held}
        for uuid, held in self.held.items():
            used = int(lines[uuid][3]) + wanted[uuid] - held
            if used > int(lines[uuid][2]):
                sys.exit("CUDA out of memory")
            lines[uuid][3] = str(used)
        draft = config.with_suffix(".draft")
        draft.write_text("".join(" ".join(line) + "\n" for line in lines.values()))
        draft.replace(config)
        self.held = wanted

    def release_and_exit(self, *_: object) -> None:
        self.hold("0")
        os._exit(0)


GPUS = Gpus()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_broken = False
    polls = 0
    # Each connection has a handler of its own.
    has_replied = False

    def do_GET(self) -> None:
        if self.path == "/health":
            self.reply(200, {})
        elif self.path == "/v1/videos/v_1/content":
            self.reply(200, b"\0\0\0\x18ftypisom")
        else:
            Handler.polls += 1
            self.reply(200, {"id": "v_1", "status": ["completed", "in_progress"][self.polls % 2]})

    def do_DELETE(self) -> None:
        is_first("deleted")
        self.reply(200, {})

    def sleep_or_wake(self, path: str) -> None:
        is_first("controlled")
        fault = os.environ.get("FAULT")
        if fault == f"hang {path}":
            FOREVER.wait()
        if fault not in (f"fail {path}", f"ignore {path}"):
            GPUS.hold(os.environ["ASLEEP_MIB" if path == "/sleep" else "AWAKE_MIB"])
        self.reply(500 if fault == f"fail {path}" else 200, {})

    def do_POST(self) -> None:
        if self.path in ("/sleep?level=1", "/wake_up"):
            self.sleep_or_wake(self.path.split("?")[0])
            return
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt") or body.get("input") or body.get("query")
        prompt = prompt or body["messages"][-1]["content"]
        print("asked", prompt, flush=True)
        if self.has_replied and "HANG_UP" in os.environ:
            is_first("hung up")
            self.close_connection = True
            return
        if not (NOTES / "gathered").exists():
            GATHERED.wait()
            is_first("gathered")
        if "SECONDS_EACH" in os.environ:
            QUEUE.submit(self.take_turn, prompt, body).result()
        elif not CAPACITY.acquire(blocking=False):
            is_first("busy")
            self.reply(429, {})
        elif not self.misbehave(prompt):
            threading.Event().wait(0.02)
            CAPACITY.release()
            self.answer(prompt, body)

    def take_turn(self, prompt: str, body: dict[str, object]) -> None:
        """A request is dropped as soon as its client hangs up, unless it stalls the server."""
        if prompt == "stall once" and is_first(prompt):
            FOREVER.wait()
        seconds = None if prompt == "endless" else float(os.environ["SECONDS_EACH"])
        hung_up, _, _ = select.select([self.connection], [], [], seconds)
        if not hung_up and not self.misbehave(prompt):
            self.answer(prompt, body)

    def misbehave(self, prompt: str) -> bool:
        if prompt == "break once" and is_first(prompt):
            Handler.is_broken = True
        if (
            prompt == "crash"
            or "CRASH" in os.environ
            or (prompt == "crash once" and is_first(prompt))
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        elif prompt == "freeze once" and is_first(prompt):
            os.kill(os.getpid(), signal.SIGSTOP)
        elif prompt == "endless":
            FOREVER.wait()
        elif prompt == "oom" or (prompt == "oom once" and is_first(prompt)):
            self.reply(500, {"error": {"message": "CUDA Out Of Memory"}})
        elif prompt == "nonsense":
            self.reply(200, b"<html>")
        elif prompt == "error" or self.is_broken:
            self.reply(500, {"error": {"message": f"cannot answer {prompt}"}})
        elif prompt == "a secret":
            self.reply(400, {"message": "a secret is too long", "type": "too_long", "code": 400})
        else:
            return False
        return True

    def answer(self, prompt: str, body: dict[str, object]) -> None:
        if prompt == "show the request":
            prompt = json.dumps(body)
        usage = {"prompt_tokens": 2, "completion_tokens": 3}
        if prompt == "too long" or (prompt == "nearly too long" and "max_tokens" in body):
            message = "This model's maximum context length is 8 tokens."
            self.reply(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})
        elif self.path == "/v1/images/generations":
            images = [b"\x89PNG" + prompt.encode(), b"\xff\xd8\xff"]
            data = [{"b64_json": base64.b64encode(image).decode()} for image in images]
            self.reply(200, {"data": data, "usage": "none"})
        elif self.path == "/v1/videos":
            self.reply(200, {"id": "v_1", "status": "queued"})
        elif self.path == "/v1/embeddings":
            self.reply(200, {"data": [{"embedding": [0.5, len(prompt)]}]})
        elif self.path == "/v1/responses":
            output = [{"type": "message", "content": [{"type": "output_text", "text": prompt}]}]
            self.reply(200, {"output": output, "usage": {"input_tokens": 5, "output_tokens": 7}})
        elif self.path == "/v1/rerank" and isinstance(documents := body["documents"], list):
            results = [{"index": i, "relevance_score": len(d)} for i, d in enumerate(documents)]
            self.reply(200, {"results": results, "usage": {"total_tokens": 4}})
        elif body.get("stream"):
            events: list[object] = [{"choices": [{"delta": {"content": c}}]} for c in prompt]
            events += [{"choices": [{"finish_reason": "length"}]}, {"choices": [], "usage": usage}]
            lines = [f"data: {json.dumps(event)}\r\n\r\n" for event in events]
            lines.append("data: [DONE]\n\n")
            self.reply(200, "".join(lines).encode(), "text/event-stream")
        else:
            choice = {"text": prompt, "message": {"content": prompt}, "finish_reason": "stop"}
            self.reply(200, {"model": "mine", "choices": [choice], "usage": usage})

    def reply(self, status: int, body: object, kind: str = "application/json") -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.has_replied = True
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        pass


def note_start() -> None:
    files = sorted(str(f.relative_to(MODEL)) for f in MODEL.rglob("*") if f.is_file())
    start = {"pid": os.getpid(), "files": files, "options": sys.argv[4:], "env": dict(os.environ)}
    with (NOTES / "starts.jsonl").open("a") as starts:
        print(json.dumps(start), file=starts)


def end_with(parent: int) -> None:
    """In a pod, the container's end does this."""
    while os.getppid() == parent:
        FOREVER.wait(0.1)
    os._exit(0)


note_start()
if "REFUSE" in os.environ:
    sys.exit(os.environ["REFUSE"])
if "AWAKE_MIB" in os.environ:
    GPUS.hold(os.environ["AWAKE_MIB"])
    signal.signal(signal.SIGTERM, GPUS.release_and_exit)
threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
