"""Downloads a repository with huggingface_hub's defaults, and prints what `client.rs` prints."""

import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

started = time.monotonic()
folder = snapshot_download(sys.argv[1].removeprefix("hf://"), cache_dir=sys.argv[2])
seconds = time.monotonic() - started
peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(seconds, peak_kib, folder)
