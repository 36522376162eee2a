"""Conversations, against transformers' own rendering."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

import pathsum
from pathsum.model.chat import ChatTemplate

import tiny

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ CONTENT }}<end>\n{% endfor %}"
REPLY = (
    "{% if add_generation_prompt %}<assistant>\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<system>\nBe kind<end>\n{% endif %}"
TEMPLATES = {
    "plain": DEFAULT_SYSTEM + TURNS.replace("CONTENT", "m.content") + REPLY,
    "trimming": TURNS.replace("CONTENT", "m.content | trim") + REPLY,
    "tools": "{% if tools is not none %}tools{% endif %}" + TURNS.replace("CONTENT", "m.content"),
}
ASK = {"role": "user", "content": "user end "}
SIZES = {"vocab_size": 256, "max_position_embeddings": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model with a token for each byte, so that a span of tokens is a span of the text."""
    folder = tiny.save("llama", tmp_path_factory.mktemp("chat"), **SIZES)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATES["plain"]}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return pathsum.load(folder)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("opening", [None, "It is", "It is ", "", "end", "a\n\n", " a", "\n"])
def test_a_chat_is_rendered_as_transformers_does(name, opening):
    begun = opening is not None
    messages = [ASK, {"role": "assistant", "content": opening}] if begun else [ASK]
    for options in ({}, {"enable_thinking": False}):
        (expected,), _ = render_jinja_template(
            [messages],
            chat_template=TEMPLATES[name],
            continue_final_message=begun,
            add_generation_prompt=not begun,
            **options,
        )
        assert ChatTemplate(TEMPLATES[name], {}).render(messages, options) == expected


THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% for key in m | sort if key != 'role' %}"
    "{{ key[0] }}{{ key | length }}={{ m[key] }};{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "a", "reasoning": "r"},
        {"content": "a", "thinking": "t"},
        {"content": "a", "reasoning_content": "c"},
        {"content": "a", "reasoning": "r", "thinking": "t"},
        {"content": "a", "reasoning": "r", "thinking": None, "reasoning_content": None},
        {"content": "a", "thinking": "t", "reasoning_content": ""},
        {"content": "a", "tool_calls": None},
        {"content": None, "tool_calls": ["f"]},
    ],
)
def test_reasoning_and_nulls_reach_the_template_as_in_transformers(folder, reply):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=THINKING)
    messages = [ASK, {"role": "assistant", **reply}, ASK]
    paths = pathsum.load(tiny.reference_model("llama", **SIZES), tokenizer).expand(
        messages, chat=True
    )
    assert "".join(paths.tokens) == tokenizer.apply_chat_template(messages, tokenize=False)


def test_an_opening_keeps_its_space_on_a_real_model(real_model):
    chat = {"opening": "The answer is "}
    result = real_model(INSTRUCT).expand("What is 2+2?", "4", chat=chat).split("layer")
    assert result.total == pytest.approx(25.82, abs=0.01)
    assert result.notes == []
