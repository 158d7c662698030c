"""Writes expected.json: what PEFT computes with each seeded adapter, and transformers with each blend.

usage: python make.py [MODELS]

It needs torch, transformers and peft. MODELS is a folder that `cargo run --example tuned` was run
in; without it, that is done first.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

HERE = Path(__file__).resolve().parent

# A byte is a token. It is longer than Phi-3's short context.
PROMPT = "By noon the tide had turned, and the goat, who had eaten the timetable, was in charge of the ferry."


def load(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def logprobs(model: torch.nn.Module) -> list[float]:
    tokens = torch.tensor(list(PROMPT.encode()))
    every = model.eval()(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    return [round(value, 3) for value in every.gather(1, tokens[1:, None])[:, 0].tolist()]


def adapted(folder: Path) -> torch.nn.Module:
    model = peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter")
    wanted = set(peft.get_peft_model_state_dict(model))
    saved = set(peft.load_peft_weights(str(folder / "adapter")))
    if wanted != saved:
        sys.exit(f"{folder.name}: PEFT would not save these tensors alike: {wanted ^ saved}")
    return model


def blended(folder: Path) -> torch.nn.Module:
    """As if the average had been saved in the base's precision."""
    model, other = load(folder / "base"), load(folder / "other")
    alpha = float((folder / "alpha").read_text())
    for weight, theirs in zip(model.parameters(), other.parameters(), strict=True):
        weight.copy_(((1 - alpha) * weight + alpha * theirs).bfloat16())
    return model


def make(models: Path) -> dict[str, Any]:
    expected: dict[str, Any] = {"prompt": PROMPT}
    for folder in sorted(models.iterdir()):
        if (folder / "adapter").exists():
            expected[f"{folder.name} adapter"] = logprobs(adapted(folder))
        if (folder / "other").exists():
            expected[f"{folder.name} blend"] = logprobs(blended(folder))
    return expected


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if len(sys.argv) == 1:
            manifest = f"--manifest-path={HERE.parent}/Cargo.toml"
            subprocess.run(["cargo", "run", manifest, "--example=tuned"], cwd=scratch, check=True)
        expected = make(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
    lines = (f'"{name}": {json.dumps(value)}' for name, value in expected.items())
    (HERE / "expected.json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    main()
