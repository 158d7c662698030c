"""Writes reference.json: transformers' greedy answers, in float32, for the seeded cases.

usage: warmset-probe write-cases FOLDER && python3 reference.py FOLDER > reference.json
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel


def answer(model: PreTrainedModel, prompt: list[int], steps: int) -> dict[str, list[float]]:
    tokens: list[float] = []
    logprobs: list[float] = []
    margins: list[float] = []
    unseen, cache = prompt, None
    for _ in range(steps):
        output = model(torch.tensor([unseen]), past_key_values=cache, logits_to_keep=1)
        top = output.logits[0, -1].log_softmax(-1).topk(2)
        unseen, cache = [top.indices[0].item()], output.past_key_values
        tokens += unseen
        logprobs.append(round(top.values[0].item(), 4))
        margins.append(round((top.values[0] - top.values[1]).item(), 4))
    return {"tokens": tokens, "logprobs": logprobs, "margins": margins}


def answer_case(folder: Path) -> str:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    case = json.loads((folder / "prompts.json").read_text())
    answers = [answer(model, prompt, case["answer_tokens"]) for prompt in case["prompts"]]
    lines = ",\n".join(f"  {json.dumps(one)}" for one in answers)
    return f'"{folder.name}": [\n{lines}\n]'


def main() -> None:
    with torch.inference_mode():
        cases = [answer_case(folder) for folder in sorted(Path(sys.argv[1]).iterdir())]
    print("{" + ",\n".join(cases) + "}")


if __name__ == "__main__":
    main()
