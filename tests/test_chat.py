"""Conversations, against transformers' own rendering."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

import pathsum
from pathsum import PathsumError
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


def test_a_bos_that_the_tokenizer_would_not_add_is_noted(real_model):
    model = real_model(INSTRUCT)
    (note,) = model.expand("Hello", contrast="Good").split("layer").notes
    assert "BOS was put first" in note
    assert model.expand("Hello", bos=False).split("layer").notes == []


def test_the_command_line_gives_a_system_message_an_opening_and_options(shell, folder):
    def text(*flags):
        return "".join(shell.json("split", folder, "Hi", *flags)["tokens"])

    assert text("--system", "No", "--opening", "- a ") == (
        "<system>\nNo<end>\n<user>\nHi<end>\n<assistant>\n- a "
    )
    assert text("--template-option", "enable_thinking=False") == text("--chat") + "<think></think>"
    assert text("--template-option", "enable_thinking=true") == text("--chat")
    slip = shell.text("split", folder, "Hi", "--template-option", "enable_thinkin=false")
    assert "Did you mean enable_thinking?" in " ".join(slip.split())
    assert "must be like" in shell.error("split", folder, "Hi", "--template-option", "think")


def test_each_role_names_its_own_words(model):
    def words(prompt, role, chat):
        result = model.expand(prompt, chat=chat, blank=role).split("layer")
        pairs = zip(result.tokens, result.contrast, strict=True)
        return "".join(token for token, other in pairs if token != other)

    chat = {"system": "system", "opening": "end "}
    found = [words([ASK], role, chat) for role in ("@system", "@user", "@assistant")]
    assert found == ["system", "user end", "end "]
    assert words("Hi", "@system", True) == "Be kind"
    assert words([ASK, {"role": "assistant", "content": "b"}, ASK], "@user", {}) == "user end" * 2
    paths = model.expand("Hi", chat=True)
    first = "".join(paths.tokens).index("Hi")
    by_name, by_number = paths.sum("input@user > ...", f"input@{first}..{first + 1} > ...")
    assert by_name.value == by_number.value != 0
    with pytest.raises(PathsumError, match="an opening"):
        paths.sum("input@assistant > ...")


def test_a_run_is_stored_under_its_chat_options(model, tmp_path):
    chat, file = {"opening": "a"}, tmp_path / "run.csv"
    means = model.run(["Hi"], target="b", chat=chat, output=file)
    assert means.total == pytest.approx(model.expand("Hi", "b", chat=chat).total)
    assert model.run(["Hi"], target="b", chat=chat, output=file).total == pytest.approx(means.total)
    with pytest.raises(PathsumError, match="chat"):
        model.run(["Hi"], target="b", chat={"opening": "c"}, output=file)


@pytest.mark.parametrize(
    ("prompt", "chat", "message"),
    [
        ("Hi", {"system": 3}, "must be text"),
        ("Hi", {"add_generation_prompt": False}, "cannot be a template option"),
        ([ASK, {"role": "assistant", "content": "a"}], {"opening": "b"}, "their own opening"),
        ([ASK, {"role": "assistant", "content": None}], True, "last message has no content"),
        ([{"role": "user", "text": "Hi"}, ASK], True, "A chat is some text"),
        ([1, 2], True, "A chat is some text"),
    ],
)
def test_a_bad_chat_is_refused(model, prompt, chat, message):
    with pytest.raises(PathsumError, match=message):
        model.expand(prompt, chat=chat)


def test_a_template_that_drops_the_opening_is_refused():
    with pytest.raises(PathsumError, match="leaves out"):
        ChatTemplate("{{ messages[0].content }}", {}).render(
            [ASK, {"role": "assistant", "content": "end"}]
        )
