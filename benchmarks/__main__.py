"""Run the default benchmarks, or a named one: `python benchmarks [name [part ...]]`."""

import subprocess
import sys
from pathlib import Path

DEFAULT_BENCHMARKS = [
    "yardstick", "varied", "single", "scaling", "features", "batches", "inference", "large",
    "latent", "diagnosis", "verification",
]  # fmt: skip
# `edges` and `limits` are long sweeps.
# `structured` needs lifelines, which the `benchmarks` extra cannot include. `gpu` needs a GPU.
BENCHMARKS = [*DEFAULT_BENCHMARKS, "edges", "limits", "structured", "gpu"]

commands = [sys.argv[1:]] if sys.argv[1:] else [[name] for name in DEFAULT_BENCHMARKS]
failed_names = []
for name, *arguments in commands:
    if name not in BENCHMARKS:
        sys.exit(f"Unknown benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}")
    print(f"\n== {name}", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    if subprocess.run([sys.executable, script, *arguments], check=False).returncode:
        failed_names.append(name)
sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)
