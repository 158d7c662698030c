"""Writes expected.json: what transformers and sentence-transformers compute with each seeded model.

usage: python make.py [MODELS]

It needs torch, transformers 5 and sentence-transformers 6. MODELS is a folder that
`cargo run --example families` was run in; without it, that is done first.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

HERE = Path(__file__).resolve().parent

# A byte is a token. The long prompt passes every window and Phi-3's short context.
LONG = (
    "The ferry left at six, with forty crates of lemons and one goat. "
    "Nobody had asked the goat where it was going, and"
)
SHORT = LONG[:45]
CROSSING = LONG[:59]  # Its answer passes Phi-3's short context.
NEW_TOKENS = 12
TEXTS = ["A", "  The Ferry left at SIX.\n", LONG, "Où est l'été? 猫と犬", LONG * 3]

# Fields to set in an encoder's files. Each set changes its vectors.
PROMPTS = {"prompts": {"query": "Find: ", "other": "No: "}, "default_prompt_name": "query"}
SETTINGS: list[dict[str, dict[str, Any]]] = [
    {"config_sentence_transformers.json": {"truncate_dim": 8}},
    {"config_sentence_transformers.json": PROMPTS | {"truncate_dim": 8}},
    {
        "config_sentence_transformers.json": PROMPTS | {"truncate_dim": 8},
        "1_Pooling/config.json": {"include_prompt": False},
    },
]

# The seeded models leave out what the engine never reads.
UNUSED = ("vision_tower", "multi_modal_projector", "pooler")


def rounded(values: torch.Tensor, digits: int) -> list[float]:
    return [round(value, digits) for value in values.tolist()]


def load(kind: type[transformers.AutoModel], folder: Path) -> torch.nn.Module:
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [name for name in report["missing_keys"] if not any(part in name for part in UNUSED)]
    if missing or report["unexpected_keys"]:
        sys.exit(f"{folder.name} lacks {missing}, and has {report['unexpected_keys']} too many")
    return model


def continuation(model: torch.nn.Module, prompt: str) -> dict[str, Any]:
    """The greedy tokens, and the log-probability of every token but the first."""
    tokens = list(prompt.encode())
    for _ in range(NEW_TOKENS):
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        tokens.append(int(logprobs[-1].argmax()))
    return scored(prompt, tokens, logprobs)


def scored(prompt: str, tokens: list[int], logprobs: torch.Tensor) -> dict[str, Any]:
    chosen = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    best_two = logprobs[-NEW_TOKENS:].topk(2).values
    return {
        "prompt": prompt,
        "tokens": tokens[-NEW_TOKENS:],
        "margins": rounded(best_two[:, 0] - best_two[:, 1], 3),
        "logprobs": rounded(chosen, 3),
    }


def generation(model: transformers.GenerationMixin, prompt: str) -> dict[str, Any]:
    """Like `continuation`, but each token is scored as `generate` saw it at its own step."""
    tokens = torch.tensor([list(prompt.encode())])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    answer = model.generate(tokens, max_new_tokens=NEW_TOKENS, eos_token_id=None, **options)
    logits = torch.cat([model(tokens).logits[0, :-1], *answer.logits])
    return scored(prompt, answer.sequences[0].tolist(), logits.log_softmax(-1))


def saved_again(folder: Path) -> object:
    """The same config, as this version of transformers spells it."""
    with tempfile.TemporaryDirectory() as scratch:
        transformers.AutoConfig.from_pretrained(folder).save_pretrained(scratch)
        return json.loads((Path(scratch) / "config.json").read_text())


def decoder(folder: Path) -> dict[str, Any]:
    model = load(transformers.AutoModelForCausalLM, folder)
    cases = {"long": continuation(model, LONG)}
    if folder.name == "phi3":
        cases["short"] = continuation(model, SHORT)
        cases["crossing"] = generation(model, CROSSING)
    return cases


def embeddings(folder: Path, texts: list[str]) -> dict[str, Any]:
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    # The engine drops the space around a text, as the library did when most models were trained.
    stripped = [text.strip() for text in texts]
    vectors = model.encode(stripped, batch_size=1, convert_to_tensor=True)
    return {"texts": texts, "vectors": [rounded(vector, 4) for vector in vectors]}


def with_settings(folder: Path, settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        changed = Path(shutil.copytree(folder, Path(scratch) / "model"))
        for name, fields in settings.items():
            file = changed / name
            saved = json.loads(file.read_text()) if file.exists() else {}
            file.write_text(json.dumps(saved | fields))
        return {"files": settings} | embeddings(changed, TEXTS[2:])


def encoder(folder: Path) -> dict[str, Any]:
    load(transformers.AutoModel, folder)
    variants = [with_settings(folder, settings) for settings in SETTINGS]
    return embeddings(folder, TEXTS) | {"settings": variants}


def make(models: Path) -> dict[str, dict[str, Any]]:
    expected = {}
    for name in json.loads((HERE / "configs.json").read_text()):
        folder = models / name
        run = encoder if (folder / "modules.json").exists() else decoder
        with torch.no_grad():
            expected[name] = run(folder) | {"config": saved_again(folder)}
    return expected


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            manifest = f"--manifest-path={HERE.parent}/Cargo.toml"
            subprocess.run(
                ["cargo", "run", manifest, "--example=families"], cwd=scratch, check=True
            )
        expected = make(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
    sections = (
        f'"{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in section.items())
        + "\n}"
        for name, section in expected.items()
    )
    (HERE / "expected.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
