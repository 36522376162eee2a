"""Build a wheel, install it with no extras in an empty environment, and use it there."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)

    def run(*command, status=0):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != status:
            sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    venv.create(folder / "env", with_pip=True)
    scripts = folder / "env" / "bin"
    # Only torch is pinned, as it is large. The rest are what the package's ranges give a user today.
    pins = (ROOT / "constraints.txt").read_text("utf-8").split()
    torch = next(pin for pin in pins if pin.startswith("torch=="))
    run(scripts / "pip", "install", "--no-compile", torch, *folder.glob("*.whl"))
    question = ["distilgpt2", "I like green tea, so I drink green"]
    answer = json.loads(run(scripts / "pathsum", "explain", *question, "--json").stdout)
    assert answer["prediction"]["name"] == " tea"
    assert abs(answer["error"]) < 1e-3
    run(scripts / "pathsum", "view", *question)
    assert "function drawFlow" in (folder / "paths.html").read_text("utf-8")
    refusal = run(scripts / "pathsum", "explain", *question, "--figure", "a.png", status=2).stderr
    assert 'pip install ".[figures]"' in refusal
    assert list(folder.glob("env/lib/*/site-packages/pathsum/py.typed"))
print("The wheel installs and works.")
