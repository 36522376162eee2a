"""the fall in a reply's log-probability when each method's top sources are really removed"""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate
from statistics import fmean

import torch
from transformers import AutoTokenizer

import pathsum

from harness import peer_process, reference, report
from passages import KINDS, Passage, passage

# How many passages of each kind. Settings were chosen on those with seeds from 100.
MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 5, "HuggingFaceTB/SmolLM2-360M-Instruct": 3}
LONGEST_REPLY = 32


class Judge:
    """All of its numbers come from transformers."""

    def __init__(self, name: str) -> None:
        self.model, self.tokenizer = reference(name), AutoTokenizer.from_pretrained(name)

    def text(self, asked: Passage, removed: Collection[int] = ()) -> str:
        context = "".join(text for n, text in enumerate(asked.pieces) if n not in removed)
        messages = [{"role": "user", "content": asked.prompt.replace("{context}", context)}]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def embedded(self, text: str, answer: list[int]) -> torch.Tensor:
        return self.model.get_input_embeddings()(
            torch.tensor([self.tokenizer(text).input_ids + answer])
        )

    def log_probability(self, x: torch.Tensor, answer: list[int]) -> torch.Tensor:
        logits = self.model(inputs_embeds=x, logits_to_keep=len(answer) + 1).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    def falls(self, asked: Passage, answer: list[int], sets: list[list[int]]) -> list[float]:
        texts = (self.text(asked, removed) for removed in [[], *sets])
        whole, *others = (self.log_probability(self.embedded(t, answer), answer) for t in texts)
        return [float(whole - each) for each in others]

    def leave_one_out(self, asked: Passage, answer: list[int]) -> list[float]:
        return self.falls(asked, answer, [[n] for n in range(len(asked.pieces))])

    def gradient(self, asked: Passage, answer: list[int]) -> list[float]:
        x = self.embedded(self.text(asked), answer).requires_grad_()
        self.log_probability(x, answer).backward()
        return self._by_piece(asked, x.grad[0].norm(dim=-1))

    def attention(self, asked: Passage, answer: list[int]) -> list[float]:
        self.model.set_attn_implementation("eager")
        x = self.embedded(self.text(asked), answer)
        patterns = self.model(inputs_embeds=x, output_attentions=True, logits_to_keep=1).attentions
        self.model.set_attn_implementation("sdpa")
        return self._by_piece(
            asked, torch.cat(patterns)[:, :, -len(answer) - 1 : -1].mean((0, 1, 2))
        )

    def _by_piece(self, asked: Passage, by_token: torch.Tensor) -> list[float]:
        text = self.text(asked)
        ends = accumulate(map(len, asked.pieces), initial=text.index("".join(asked.pieces)))
        stops = [
            stop for _, stop in self.tokenizer(text, return_offsets_mapping=True).offset_mapping
        ]
        owners = torch.bucketize(torch.tensor(stops), torch.tensor(list(ends))) - 1
        return [float(by_token[: len(stops)][owners == n].sum()) for n in range(len(asked.pieces))]


def context_cite(name: str, asked: list[Passage], answers: list[str]) -> list[dict]:
    rows = [each._asdict() | {"answer": text} for each, text in zip(asked, answers, strict=True)]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(rows, file)
        file.flush()
        return json.loads(
            peer_process("contextcite", "citing.py", name, file.name)[2].splitlines()[-1]
        )


def measure(name: str, count: int) -> None:
    model, judge = pathsum.load(name), Judge(name)
    passages = [passage(kind, seed) for kind in KINDS for seed in range(count)]
    prompts = (each.prompt.replace("{context}", "".join(each.pieces)) for each in passages)
    replies = [model.generate(prompt, LONGEST_REPLY, chat=True) for prompt in prompts]
    falls, times, backed = defaultdict(list), defaultdict(list), defaultdict(list)
    cited = context_cite(name, passages, replies)

    def shares(asked: Passage, answer: list[int]) -> list[float]:
        found = model.sources(asked.prompt, asked.pieces, answer, chat=True, check=0)
        return [row.value for row in found]

    methods = {
        "pathsum": shares,
        "leave-one-out": judge.leave_one_out,
        "attention": judge.attention,
        "the gradient's norm": judge.gradient,
    }
    for asked, reply, theirs in zip(passages, replies, cited, strict=True):
        ids, scores = list(reply.ids), {"ContextCite": theirs["scores"]}
        times["ContextCite"].append(theirs["seconds"])
        for method, job in methods.items():
            start = time.perf_counter()
            scores[method] = job(asked, ids)
            times[method].append(time.perf_counter() - start)
        tops = {
            m: sorted(range(len(s)), key=s.__getitem__, reverse=True)[:3] for m, s in scores.items()
        }
        of_three = judge.falls(asked, ids, list(tops.values()))
        for (method, top), three in zip(tops.items(), of_three, strict=True):
            falls[method].append((scores["leave-one-out"][top[0]], three))
        backups = model.sources(asked.prompt, asked.pieces, reply, chat=True).backups
        backed[asked.kind].append([each["pieces"] == asked.planted for each in backups])
    print(f"{name}, {len(passages)} passages: top 1, top 3, seconds, and top 1 by kind")
    for method, own in falls.items():
        by_kind = (fmean(one for one, _ in own[n : n + count]) for n in range(0, len(own), count))
        means = [*map(fmean, zip(*own, strict=True)), fmean(times[method]), *by_kind]
        report(method, *(f"{mean:6.2f}" for mean in means))
    for kind, found in backed.items():
        planted, other = sum(map(any, found)), sum(not all(each) for each in found)
        report(
            f"backups, {kind}", f"the planted pair in {planted}", f"others in {other} of {count}"
        )


def main() -> None:
    for name, count in MODELS.items():
        measure(name, count)
