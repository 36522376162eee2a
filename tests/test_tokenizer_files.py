"""A tokenizer's files, against the tokenizer that transformers builds from them."""

import json
import sys

import pytest
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import pathsum
from pathsum import PathsumError
from pathsum.model.fingerprint import fingerprint
from pathsum.model.repository import Directory
from pathsum.model.tokenizer_files import live_tokens, read_tokens

import tiny

END, START, STOP = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# Each of these is cut differently by some class: digits, capitals, punctuation, an accent's form.
WORDS = "In 1984 I'M sure.\n\n  (cafe\u0301 or caf\u00e9)"
TEXT = f"{START}user\n{WORDS} <tool> a{STOP}\n{END}"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)


def write(folder, name, values):
    (folder / name).write_text(json.dumps(values), "utf-8")


def with_pairs(folder, family="qwen2"):
    """A tiny model with vocab.json and merges.txt, and the first id that they leave free."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=[END], show_progress=False
    )
    tokenizer.train_from_iterator([WORDS, *WORDS.split(), " 1984", "'M", ".\n\n"], trainer)
    tiny.save(family, folder, vocab_size=400, max_position_embeddings=64)
    tokenizer.model.save(str(folder))
    return tokenizer.get_vocab_size()


def listed(first):
    """The added tokens as transformers has written them since 4.34."""
    tokens = [
        {"content": START, "special": True, "normalized": False},
        {"content": STOP, "special": True, "normalized": False},
        {"content": "<tool>", "special": False, "lstrip": True, "rstrip": True},
    ]
    return {"added_tokens_decoder": {str(first + n): token for n, token in enumerate(tokens)}}


def ids(model, *arguments, **options):
    return list(model.expand(*arguments, **options)._run.case.ids)


def test_each_class_cuts_text_as_in_transformers(tmp_path):
    first, found = with_pairs(tmp_path), set()
    for name in ("GPT2", "CodeGen", "GPTNeoX", "Qwen2"):
        for prefix in (False, True):
            settings = {"tokenizer_class": f"{name}TokenizerFast", "add_prefix_space": prefix}
            write(tmp_path, "tokenizer_config.json", settings | listed(first))
            expected = getattr(transformers, f"{name}Tokenizer").from_pretrained(tmp_path)(TEXT)
            assert ids(pathsum.load(tmp_path), TEXT, bos=False) == expected.input_ids
            found.add(tuple(expected.input_ids))
    assert len(found) == 6


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen2"])
def test_with_no_class_the_models_family_decides(tmp_path, family):
    first = with_pairs(tmp_path, family)
    write(tmp_path, "added_tokens.json", {"<tool>": first + 1, START: first})
    write(
        tmp_path,
        "special_tokens_map.json",
        {"additional_special_tokens": [START], "eos_token": STOP},
    )
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = pathsum.load(tmp_path)
    assert ids(model, TEXT, bos=False) == expected(TEXT).input_ids
    assert (model.info().bos, model.info().vocabulary) == (expected.bos_token, len(expected))


def test_a_chat_keeps_its_markers_whole(tmp_path):
    settings = {"tokenizer_class": "Qwen2Tokenizer", "chat_template": TEMPLATE}
    write(tmp_path, "tokenizer_config.json", settings | listed(with_pairs(tmp_path)))
    chat = [{"role": "user", "content": WORDS}]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat)
    assert ids(pathsum.load(tmp_path), chat, chat=True) == expected.input_ids


@pytest.mark.parametrize("adds", [False, True])
def test_a_bos_that_ends_no_text_is_added_only_if_the_tokenizer_adds_it(tmp_path, adds):
    settings = {"bos_token": START, "add_bos_token": adds}
    write(tmp_path, "tokenizer_config.json", settings | listed(with_pairs(tmp_path, "opt")))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("a").input_ids
    paths = pathsum.load(tmp_path).expand("a")
    assert (paths.tokens, len(expected)) == ([START] * adds + ["a"], 1 + adds)
    assert paths.split("head").notes == []


def like_llama_2(folder, family="llama", *, puts_first=None, **settings):
    """A tokenizer.json in Llama 2's form, whose normalizer puts a space before each piece of text."""
    pieces = ["<unk>", "<s>", "</s>", *"▁<>/[]\nabhiknst", "▁a", "▁b"]
    tokenizer = Tokenizer(
        models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:3])
    if puts_first:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{puts_first} $A", special_tokens=[(puts_first, pieces.index(puts_first))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    write(folder, "tokenizer_config.json", usual | settings)
    write(folder, "config.json", {"model_type": family})
    return tokenizer


def read(folder, **config):
    config = json.loads((folder / "config.json").read_text()) | config
    return read_tokens([Directory(folder)], config, 1000)[0]


def assert_as_in_transformers(folder, *texts):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for ours in (read(folder), live_tokens(theirs, {}, 1000)):
        for text in texts:
            first = [ours.bos] if ours.adds_bos else []
            assert first + ours.encode(text) == theirs(text).input_ids


@pytest.mark.parametrize("puts_first", [None, "<s>", "</s>"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": True},
        {"add_bos_token": False},
        {"bos_token": None},
        {"eos_token": "<s>", "chat_template": TEMPLATE},
    ],
)
def test_plain_text_gets_bos_if_transformers_adds_it(tmp_path, puts_first, settings):
    like_llama_2(tmp_path, puts_first=puts_first, **settings)
    assert_as_in_transformers(tmp_path, "a b")


def test_a_base_model_whose_bos_ends_its_texts_keeps_it(tmp_path):
    bare = like_llama_2(tmp_path, eos_token="<s>")
    live = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert 1 not in live("a").input_ids
    assert read(tmp_path).adds_bos
    assert live_tokens(live, {}, 1000).adds_bos
    for eos, adds in ((1, True), ([2, 1], True), (2, False)):
        config = {"bos_token_id": 1, "eos_token_id": eos}
        assert live_tokens(bare, config, 1000).adds_bos == adds


def test_a_checkpoint_of_transformer_lens_keeps_its_bos(tmp_path):
    like_llama_2(tmp_path)
    assert not read(tmp_path).adds_bos
    assert read(tmp_path, model_type=None, d_model=8).adds_bos


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": False},
        {"legacy": True},
        {"add_prefix_space": False},
        {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"},
        {"split_special_tokens": True},
    ],
)
def test_a_space_follows_a_special_token_as_in_transformers(tmp_path, family, settings):
    like_llama_2(tmp_path, family, **settings)
    assert_as_in_transformers(tmp_path, "<s>a b</s><s>[a]", "<s> a", " a", "a\n  b")


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"20": {"content": "<think>"}}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"25": {"content": "<think>"}}}),
        (
            "tokenizer_config.json",
            {"added_tokens_decoder": {"2": {"content": "</s>", "special": True, "rstrip": True}}},
        ),
        ("tokenizer_config.json", {"additional_special_tokens": ["<think>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"think_token": "<think>"}}),
        ("tokenizer_config.json", {"think_token": "<think>"}),
        ("special_tokens_map.json", {"pad_token": "<think>"}),
        ("added_tokens.json", {"<think>": 20}),
    ],
)
def test_tokens_that_tokenizer_json_lacks_are_added(tmp_path, family, name, values):
    like_llama_2(tmp_path, family)
    text = "<think>a <think> b</s>  a"
    without = read(tmp_path).encode(text)
    if name == "tokenizer_config.json":
        like_llama_2(tmp_path, family, **values)
    else:
        write(tmp_path, name, values)
    assert read(tmp_path).encode(text) != without
    assert_as_in_transformers(tmp_path, text)


@pytest.mark.parametrize("prefix", [False, True])
def test_the_settings_decide_a_byte_level_prefix_space(tmp_path, prefix):
    with_pairs(tmp_path, "opt")
    built = transformers.GPT2Tokenizer.from_pretrained(tmp_path, add_prefix_space=not prefix)
    built.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"add_prefix_space": prefix, "chat_template": TEMPLATE}
    write(tmp_path, "tokenizer_config.json", settings)
    assert_as_in_transformers(tmp_path, WORDS)


def test_a_tokenizer_that_agrees_with_its_settings_keeps_its_stored_form(tmp_path):
    like_llama_2(tmp_path, legacy=False, added_tokens_decoder={"20": {"content": "<think>"}})
    saved = tmp_path / "saved"
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(saved)
    write(saved, "config.json", {"model_type": "llama"})
    as_stored = Tokenizer.from_file(str(saved / "tokenizer.json")).to_str()
    assert read(saved)._tokenizer.to_str() == as_stored


def test_a_sentencepiece_file_is_read(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    file = tiny.save("llama", tmp_path, vocab_size=400) / "tokenizer.model"
    with file.open("wb") as written:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a banana in a bandana", "In 1984 a cab ran"]),
            model_writer=written,
            model_type="bpe",
            byte_fallback=True,
            vocab_size=285,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write(tmp_path, "tokenizer_config.json", settings)
    text = "a cab in 1984!"
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(text, add_bos=True)
    assert ids(pathsum.load(tmp_path), text) == expected


def test_without_transformers_the_older_files_say_how_to_install_it(tmp_path, monkeypatch):
    with_pairs(tmp_path, "gpt2")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(PathsumError, match=r'no tokenizer.json.*pip install ".\[transformers\]"'):
        pathsum.load(tmp_path)
    theirs.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ids(pathsum.load(tmp_path), WORDS, bos=False) == theirs(WORDS).input_ids


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    with_pairs(tmp_path, "llama")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write(tmp_path, "tokenizer_config.json", code)
    with pytest.raises(PathsumError, match="custom code"):
        pathsum.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}'),
        ("tokenizer_config.json", '{"added_tokens_decoder": [1]}'),
        ("merges.txt", "a b c"),
        ("merges.txt", ""),
        ("vocab.json", '{"a": "b"}'),
    ],
)
def test_older_files_that_disagree_are_refused(tmp_path, name, content):
    with_pairs(tmp_path, "gpt2")
    (tmp_path / name).write_text(content)
    with pytest.raises(PathsumError, match="transformers cannot read its tokenizer"):
        pathsum.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("added_tokens.json", {"<tool>": "x"}),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}),
        ("tokenizer_config.json", {"eos_token": {"content": 3}}),
    ],
)
def test_added_tokens_in_another_form_are_refused(tmp_path, name, values):
    like_llama_2(tmp_path)
    write(tmp_path, name, values)
    with pytest.raises(PathsumError, match="not as transformers writes them"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("family", "released"),
    [("gpt2", "d1ee048e756bfae6"), ("gpt_neox", "95c37750bcfb7886"), ("qwen2", "a2d086560960a031")],
)
def test_older_files_keep_the_fingerprint_that_stored_runs_have(tmp_path, family, released):
    tiny.save(family, tmp_path, vocab_size=400)
    write(tmp_path, "vocab.json", {END: 0, "a": 1, "b": 2, "\u0120": 3, "ab": 4})
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    assert fingerprint(pathsum.load(tmp_path)._loaded).tokenizer == released
