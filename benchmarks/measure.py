"""Run a command, then print its seconds and its peak resident gigabytes."""

import json
import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
print("\n" + json.dumps([time.perf_counter() - start, peak / 1e9]))
sys.exit(status)
