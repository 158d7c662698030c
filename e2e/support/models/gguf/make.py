"""Makes the files beside it with llama.cpp's tools, so that no test rests on a writer of our own.

usage: python make.py target/xtask/llama.cpp

`cargo xtask bench engine` leaves llama.cpp in that folder, built, and a Python that has what this
needs in target/xtask/conda/bench.
"""

import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

BINDINGS = Path(sys.argv[1]).resolve()
SOURCE = BINDINGS / "vendor/llama.cpp"
BUILT = SOURCE / "build/bin"
HERE = Path(__file__).resolve().parent

sys.path[:0] = [str(BINDINGS), str(SOURCE), str(SOURCE / "gguf-py")]
os.environ["LLAMA_CPP_LIB_PATH"] = str(BUILT)
sys.modules["diskcache"] = Mock()  # The bindings import it for a cache that is not used here.

import convert_hf_to_gguf
import gguf
import llama_cpp
import sentencepiece
import tokenizers

# The parts of one stacked matrix differ, and floats lie beside blocks.
TYPES = {
    "0.attn_q": "q4_k",
    "0.attn_k": "q5_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q5_0",
    "0.ffn_(gate|up)": "q5_k",
    "0.ffn_down": "q4_1",
    "1.attn_q": "q4_0",
    "1.attn_k": "f16",
    "1.attn_v": "q8_0",
    "1.attn_output": "bf16",
    "1.ffn_(gate|up)": "q5_1",
    "1.ffn_down": "f32",
}
FAMILIES = ["qwen2", "qwen3", "gemma3"]
PROMPT = "The quick brown fox jumps over the lazy dog, and then it jumps back again."
PRE_TOKENIZERS = ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken"]
TEXTS = [
    "Hello world, hello again.",
    " leading, trailing and   inner spaces  ",
    "I'm sure they'll say IT'S fine, and we'Re not",
    "1 22 333 4444 1234567.89 x  42",
    "camelCase HTTPServer snake_case path/to/file();/\n/",
    "lines\n\n\tand\r\n  tabs \n \n",
    "Où est l'été? Привет, 猫と犬 🐈",
    "<s>turn</s> after<tool>call",
    "zebra zebra",
]
UNSEEN = ["ğ 🦙 \u0000 龘", "", " "]


def convert(folder: Path, out: Path) -> None:
    """The converter knows pre-tokenizers by their hashes, and the seeded one is not among them."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {"<|start|>": 256, "<|end|>": 257, "ĀĀ": 258}
    saved["model"]["merges"] = [["Ā", "Ā"]]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    arguments = ["convert", str(folder), "--outtype=bf16", f"--outfile={out}"]
    with (
        patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"),
        patch("sys.argv", arguments),
    ):
        convert_hf_to_gguf.main()


def quantize(source: Path, out: Path, name: str, *options: str) -> Path:
    subprocess.run([BUILT / "llama-quantize", *options, source, out, name], check=True)
    return out


def digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def blocks(path: Path) -> dict[str, str]:
    """The rows are sorted, because the converter reorders those of queries and keys."""
    matrices = (tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2)
    return {
        matrix.name: f"{matrix.tensor_type.name} {digest(sorted(map(bytes, matrix.data)))}"
        for matrix in matrices
    }


def values(path: Path) -> dict[str, str]:
    """Adding zero turns -0 into 0."""
    return {
        tensor.name: f"{tensor.tensor_type.name} "
        + digest([(gguf.dequantize(tensor.data, tensor.tensor_type) + 0).tobytes()])
        for tensor in gguf.GGUFReader(path).tensors
    }


def next_token(path: Path, scratch: Path) -> dict[str, Any]:
    """The same weights in F32 keep llama.cpp from rounding what it multiplies by them."""
    floats = quantize(path, scratch / "floats.gguf", "F32", "--allow-requantize")
    model = llama_cpp.Llama(str(floats), logits_all=True, verbose=False)
    model.eval(model.tokenize(PROMPT.encode()))
    logprobs = model.logits_to_logprobs(model.eval_logits[-1])
    return {"prompt": PROMPT, "logprobs": [round(float(value), 3) for value in logprobs]}


def write_vocabulary(path: Path, model: str, **settings: object) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def write_byte_level(path: Path, pre_tokenizer: str) -> None:
    """Merges are learnt across words, so that a cut in the wrong place changes the tokens."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    level = tokenizers.pre_tokenizers.ByteLevel
    trained.pre_tokenizer = level(add_prefix_space=False, use_regex=False)
    runs = [text[at : at + 3] for text in TEXTS for at in range(len(text))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=480, initial_alphabet=level.alphabet())
    trained.train_from_iterator([run for run in runs if run != "<s>"], trainer)
    learnt = json.loads(trained.to_str())["model"]
    # No merge makes this word, so only a tokenizer that looks words up whole will find it.
    tokens = [*learnt["vocab"], "Ġzebra"]
    write_vocabulary(
        path,
        "gpt2",
        tokenizer_pre=pre_tokenizer,
        token_list=[*tokens, "<s>", "</s>", "<tool>"],
        token_types=[1] * len(tokens) + [3, 3, 4],
        token_merges=[" ".join(merge) for merge in learnt["merges"]],
        bos_token_id=len(tokens),
        eos_token_id=len(tokens) + 1,
    )


def write_sentence_piece(path: Path) -> None:
    saved = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=saved,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ids = range(model.vocab_size())
    types = [2 if model.is_unknown(i) else 3 if model.is_control(i) else 1 for i in ids]
    write_vocabulary(
        path,
        "llama",
        token_list=[model.id_to_piece(i) for i in ids],
        token_scores=[model.get_score(i) for i in ids],
        token_types=[6 if model.is_byte(i) else types[i] for i in ids],
    )


def tokens(path: Path) -> dict[str, list[int]]:
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    return {text: model.tokenize(text.encode(), True, True) for text in TEXTS + UNSEEN}


def make(scratch: Path) -> dict[str, dict[str, Any]]:
    run = ["cargo", "run", f"--manifest-path={HERE.parent}/Cargo.toml", "--example=gguf_sources"]
    subprocess.run(run, cwd=scratch, check=True)
    converted = {name: scratch / f"{name}.gguf" for name in ["wide", "tied"]}
    converted["narrow"] = HERE / "bf16.gguf"
    for name, path in converted.items():
        convert(scratch / name, path)
    for name in FAMILIES:
        convert(scratch / name, HERE / f"{name}.gguf")
    split = [str(BUILT / "llama-gguf-split"), "--split-max-tensors", "10", "qwen2.gguf", "qwen2"]
    subprocess.run(split, cwd=HERE, check=True)

    mix = [part for name, to in TYPES.items() for part in ["--tensor-type", f"blk.{name}={to}"]]
    every_type = quantize(converted["wide"], HERE / "every-type.gguf", "Q4_K_M", *mix)

    vocabularies = [HERE / f"vocab-{name}.gguf" for name in [*PRE_TOKENIZERS, "sentencepiece"]]
    for name, path in zip(PRE_TOKENIZERS, vocabularies, strict=False):
        write_byte_level(path, name)
    write_sentence_piece(vocabularies[-1])

    return {
        "blocks": {
            f"{name} {to}": blocks(quantize(path, scratch / "quantized.gguf", to))
            for name, path in converted.items()
            for to in ["Q8_0", "Q4_0"]
        },
        "values": values(every_type),
        "next_token": {
            path.name: next_token(path, scratch) for path in [every_type, converted["narrow"]]
        },
        "tokens": {path.name: tokens(path) for path in vocabularies},
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        expected = make(Path(scratch))
    sections = (
        f'"{name}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in section.items())
        + "\n}"
        for name, section in expected.items()
    )
    (HERE / "expected.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
