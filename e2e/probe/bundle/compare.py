"""Prints the engine's speeds, beside transformers' and the GPU's limits if PyTorch is installed.

usage: compare.py MODEL_FOLDER SPEED_JSON
"""

import importlib.util
import json
import re
import sys
from pathlib import Path


def bytes_read_each_step(folder: Path) -> int:
    """Every weight but an untied embedding, of which a step reads one row."""
    config = json.loads((folder / "config.json").read_text())
    embedding: int = 2 * config["vocab_size"] * config["hidden_size"]
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return stored if config["tie_word_embeddings"] else stored - embedding


def main() -> None:
    folder, report = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    print(f"{report['device']}: opened in {report['openSeconds']:.2f} s,", end=" ")
    print(f"model loaded in {report['loadSeconds']:.2f} s")

    peer = None
    if all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        from peer import Peer

        peer = Peer(folder)
    else:
        print("No peer: PyTorch and transformers are not installed.")

    print("| sequences x prompt + answer | prefill, tokens/s | decode, tokens/s", end=" ")
    print("| whole, s | transformers, s | ratio |\n" + "| ---: " * 6 + "|")
    for row in report["workloads"]:
        sequences, prompt, answer = map(int, re.split("[x+]", row["workload"]))
        prefill, decode = row["prefillTokensPerSecond"], row.get("decodeTokensPerSecond")
        seconds = row.get("seconds", sequences * prompt / prefill)
        cells = [row["workload"], f"{prefill:.0f}", f"{decode:.0f}" if decode else ""]
        cells.append(f"{seconds:.3f}")
        if peer:
            theirs = peer.generate_seconds(sequences, prompt, 1 + answer)
            cells += [f"{theirs:.3f}", f"{theirs / seconds:.2f}x"]
        print("| " + " | ".join(cells) + " |")

    if peer:
        rate = report["workloads"][0]["decodeTokensPerSecond"] * bytes_read_each_step(folder)
        limit = peer.copy_bytes_per_second()
        print(f"One sequence reads weights at {rate / 1e9:.0f} GB/s:", end=" ")
        print(f"{rate / limit:.0%} of a device copy's {limit / 1e9:.0f} GB/s. Peer: {peer.name}.")


if __name__ == "__main__":
    main()
