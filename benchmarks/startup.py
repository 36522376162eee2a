"""the whole explain process, against TransformerLens 4.5's import, load and one-hop attribution"""

import compileall
import statistics

from harness import HERE, MARY, pathsum_process, peer_process, report

AIM = ("--target", " Mary", "--versus", " John")
OPTIONS = {"frozen": (), "a contrast": ("--contrast", MARY.replace("John gave", "Mary gave"))}


def main() -> None:
    # pip compiles what it installs, as it did the peer, but not an editable package.
    compileall.compile_dir(HERE.parent / "src", quiet=1)
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
        ours, theirs = {kind: [] for kind in OPTIONS}, []
        for _ in range(5):
            for kind, options in OPTIONS.items():
                ours[kind].append(pathsum_process("explain", name, MARY, *AIM, *options))
            theirs.append(peer_process(4, "one_hop.py", name, MARY))
        for kind, own in ours.items():
            for column, (what, unit) in enumerate((("time", "s"), ("memory", "GB"))):
                a, b = (statistics.median(run[column] for run in runs) for runs in (own, theirs))
                figures = f"{a / b:.2f} of the peer's", f"({a:.2f} against {b:.2f} {unit})"
                report(f"{name}, {kind}, {what}", *figures)
