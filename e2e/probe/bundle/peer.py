"""transformers on the same GPU and the same weights."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


class Peer:
    def __init__(self, folder: Path) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").cuda()

    def generate_seconds(self, sequences: int, prompt_tokens: int, new_tokens: int) -> float:
        """One batched, greedy `generate`, timed after an untimed one of the same shape."""
        prompts = torch.randint(256, (sequences, prompt_tokens), device="cuda")

        def generate() -> object:
            return self.model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                min_new_tokens=new_tokens,
                max_new_tokens=new_tokens,
                pad_token_id=0,
            )

        generate()
        return seconds_of(generate)

    @staticmethod
    def copy_bytes_per_second() -> float:
        """Counts the bytes read and the bytes written."""
        source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)
        copies = 20

        def copy() -> None:
            for _ in range(copies):
                target.copy_(source)

        size: int = source.numel()
        return 2 * size * copies / min(seconds_of(copy) for _ in range(3))
