"""The names that SAELens gives to releases, and TransformerLens to models.

Both are from those packages' own lists, in versions 6.61 and 4.5.
"""

import re
from pathlib import PurePosixPath

from pathsum.model.loading import ALIASES

# A pattern for some releases, and their repository on the hub.
_RELEASES = {
    "gpt2-small-res-jb": "jbloom/GPT2-Small-SAEs-Reformatted",
    "gpt2-small-res-jb-feature-splitting": "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    r"gpt2-small-([a-z-]+)-v5-(\d+k)": r"jbloom/GPT2-Small-OAI-v5-\2-\1-SAEs",
    "gpt2-small-mlp-tm": "tommmcgrath/gpt2-small-mlp-out-saes",
    r"gpt2-small-(res_\w+-ajt)": r"neuronpedia/gpt2-small__\1",
    r"pythia-70m-deduped-(\w+-sm)": r"ctigges/pythia-70m-deduped__\1_processed",
    "llama-3-8b-it-res-jh": "Juliushanhanhan/llama-3-8b-it-res",
    "mistral-7b-res-wg": "JoshEngels/Mistral-7B-Residual-Stream-SAEs",
    "gemma-2b-res-jb": "jbloom/Gemma-2b-Residual-Stream-SAEs",
    "gemma-2b-it-res-jb": "jbloom/Gemma-2b-IT-Residual-Stream-SAEs",
    r"(gemma-scope-2-\w+-(?:pt|it))-[a-z-]+": r"google/\1",
    r"(gemma-scope-\w+-(?:pt|it)-[a-z]+)(?:-canonical)?": r"google/\1",
}
# The others are in formats of their makers' own.
_OTHER_RELEASES = re.compile(
    r"(gpt2-small|gemma-\d|llama[-_](?:scope|\d)|qwen(?:-scope|\d)|sae_?bench|mwhanna|mntss|goodfire"
    r"|temporal-sae|gpt-oss|deepseek-r1)[\w.]*[-_][\w.-]+"
)
_OLD_PYTHIA_SIZES = {"19m": "70m", "125m": "160m", "350m": "410m", "800m": "1b", "1.3b": "1.4b"}
_OLD_PYTHIA_SIZES |= {"2.7b": "2.8b", "6.7b": "6.9b", "13b": "12b"}
_OTHER_NAMES = {
    "distil+-?gpt2|gpt2-xs": "distilgpt2",
    "gpt-?j": "gpt-j-6b",
    "neo|(gpt-)?neo-small": "gpt-neo-125m",
    "(gpt-)?neo-medium": "gpt-neo-1.3b",
    "(gpt-)?neo-large": "gpt-neo-2.7b",
    "(gpt-)?neox": "gpt-neox-20b",
    "pythia(-v0|)": r"pythia-70m\1",
    **{f"pythia-{old}(-.*|)": rf"pythia-{new}\1" for old, new in _OLD_PYTHIA_SIZES.items()},
    "opt(-small)?": "opt-125m",
    **{
        f"opt-{old}": f"opt-{new}"
        for old, new in [("medium", "1.3b"), ("large", "2.7b"), ("xl", "6.7b")]
    },
    "mistral-7b(-instruct|)": r"mistral-7b\1-v0.1",
    "mixtral(?:-8x7b)?(-instruct|)": r"mixtral-8x7b\1-v0.1",
    "phi-3": "phi-3-mini-4k-instruct",
    "olmo-2-1b": "olmo-2-0425-1b",
    "olmo-2-7b": "olmo-2-1124-7b",
    "olmoe": "olmoe-1b-7b-0924",
    "gpt-oss": "gpt-oss-20b",
    "tiny-stories-(instruct-|)1l-21m": r"tinystories-\g<1>1layer-21m",
    "tiny-stories-(instruct-|)2l-33m": r"tinystories-\g<1>2layers-33m",
    "gemma-v3-(.*)": r"gemma-3-\1",
    "gemma-3-270m-pt": "gemma-3-270m",
}


def release_advice(name: str) -> str | None:
    """What to give in place of one of SAELens's releases, which may be followed by an id."""
    release, _, within = name.partition("/")
    start = f"{release[:80]} is SAELens's name for a release."
    for pattern, repository in _RELEASES.items():
        if found := re.fullmatch(pattern, release):
            hub_id = found.expand(repository)
            if within and not within.endswith("canonical"):
                return f"{start} Give {hub_id}/{within[:200]}, or {hub_id} for a list of folders."
            return f"{start} Give {hub_id} for a list of its folders, and then add one."
    if _OTHER_RELEASES.fullmatch(release):
        return (
            f"{release[:80]} looks like SAELens's name for a release. In Python, give pathsum the "
            f'object from sae_lens.SAE.from_pretrained("{release[:80]}", "{within[:200] or "ID"}").'
        )
    return None


def same_model(one: str, other: str) -> bool:
    return _plain(one) == _plain(other)


def _plain(model: str) -> str:
    name = PurePosixPath(ALIASES.get(model.lower(), model).lower()).name
    for pattern, usual in _OTHER_NAMES.items():
        if found := re.fullmatch(pattern, name):
            name = found.expand(usual)
    return re.sub(r"^meta-|-small$|-hf$|[^a-z0-9]", "", name)
