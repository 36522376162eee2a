"""whole processes on GPT-2 as the prompt and k grow, beside the memory that `info` estimates"""

import pathsum

from harness import pathsum_process, prompt_ids, report


def main() -> None:
    model = pathsum.load("gpt2")
    jobs = [(length, ["explain"]) for length in (15, 128, 512, 1024)]
    jobs += [(15, ["explain", "--json", "--top", k]) for k in ("1000", "10000")]
    jobs += [(length, ["explain", "--prove", "--top", "20"]) for length in (15, 128)]
    # The third token is changed, so that nearly the whole prompt differs between the two runs.
    jobs += [(length, ["explain", "--blank", "2"]) for length in (15, 150, 1024)]
    jobs += [(15, ["explain", "--blank", "2", "--json", "--top", k]) for k in ("200", "2000")]
    for length, words in jobs:
        ids = " ".join(map(str, prompt_ids("openai-community/gpt2", length)))
        elapsed, peak, _ = pathsum_process(*words, "gpt2", ids, "--ids")
        info = model.info(length)
        run = info.contrast_bytes if "--blank" in words else info.run_bytes
        stated = f"(weights and run: {(info.weights_bytes + run) / 1e9:.2f} GB)"
        report(f"{' '.join(words)}, {length} tokens", f"{elapsed:5.1f} s", f"{peak:.2f} GB", stated)
