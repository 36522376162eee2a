"""Run the benchmarks that are named, or all of them."""

import importlib
import sys

NAMES = (
    "startup",
    "speed",
    "contrast",
    "two_runs",
    "lengths",
    "sources",
    "replies",
    "threads",
    "graph",
    "recall",
    "units",
    "weights",
    "circuits",
    "faithfulness",
    "files",
    "data_sets",
    "page",
    "memory",
    "quantised",
    "hybrid",
    "long_prompts",
    "scaled",
    "large",
    "gpu",
)

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name}. Choose from {', '.join(NAMES)}.")
    module = importlib.import_module(name)
    print(f"\n{name}: {module.__doc__}", flush=True)
    module.main()
