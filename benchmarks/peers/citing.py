"""ContextCite with its defaults, on the pieces and answers in a file. It prints scores and seconds."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Importing it fetches a sentence model, which given pieces do not need.
with mock.patch("nltk.download"):
    from context_cite import ContextCiter
    from context_cite.context_partitioner import BaseContextPartitioner


class Given(BaseContextPartitioner):
    def __init__(self, pieces):
        super().__init__("".join(pieces))
        self.pieces = pieces

    @property
    def num_sources(self):
        return len(self.pieces)

    def split_context(self):
        pass

    def get_source(self, index):
        return self.pieces[index]

    def get_context(self, mask=None):
        return "".join(text for n, text in enumerate(self.pieces) if mask is None or mask[n])


name, file = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer, found = AutoTokenizer.from_pretrained(name), []
for asked in json.loads(Path(file).read_text()):
    start, given = time.perf_counter(), Given(asked["pieces"])
    options = {"prompt_template": asked["prompt"], "partitioner": given}
    citer = ContextCiter(model, tokenizer, given.context, "", **options)
    # It has no option for an answer that is given.
    citer._cache["output"] = citer._get_prompt_ids(return_prompt=True)[1] + asked["answer"]
    scores = citer.get_attributions(verbose=False).tolist()
    found.append({"scores": scores, "seconds": time.perf_counter() - start})
print(json.dumps(found))
