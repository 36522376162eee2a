import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import pathsum
from pathsum import PathsumError

import tiny

BOS = "<|endoftext|>"


def with_tokenizer(folder, **settings):
    """A tiny model whose tokenizer, like Llama 2's, puts a space before every text."""
    pieces = ["<s>", "▁", "a", "\n", "b", "▁a", "▁b", "<0xE2>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.enable_truncation(1)
    tiny.save("llama", folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return pathsum.load(folder)


def test_bos_is_there_once_or_not_at_all(gpt2, real_model, tmp_path):
    assert gpt2.expand("Hello there").tokens == [BOS, "Hello", " there"]
    assert gpt2.expand("Hello there", bos=False).tokens == ["Hello", " there"]
    assert gpt2.expand(BOS + "Hello there").tokens == [BOS, "Hello", " there"]
    assert gpt2.expand([15496]).tokens == ["Hello"]
    assert real_model("pythia-70m").expand("Hello there").tokens == [BOS, "Hello", " there"]
    assert with_tokenizer(tmp_path, bos_token=None).expand("a b").tokens == [" a", " b"]


def test_a_tokenizer_that_adds_a_space_does_not_change_the_target(tmp_path):
    model = with_tokenizer(tmp_path, bos_token={"content": "<s>"})
    assert model.expand("a b").tokens == ["<s>", " a", " b"]
    assert model.expand([7]).tokens == ["<0xE2>"]
    assert model.expand("a", " b").total == model.expand("a", 6).total
    assert model.expand("a", "b").total == model.expand("a", 4).total


def test_padding_rows_are_never_listed(tmp_path):
    paths = with_tokenizer(tmp_path).expand("a b a")
    listed = [token.id for row in paths.split("path") for token in row.up]
    assert listed
    assert max(*listed, paths.top().prediction.id) < 8
    with pytest.raises(PathsumError, match="run from 0 to 7"):
        paths.swap(1, 8)


def test_a_vocabulary_and_merges_stand_in_for_a_tokenizer_file(gpt2, tmp_path):
    tiny.save("gpt2", tmp_path, vocab_size=50257, bos_token_id=50256, eos_token_id=50256)
    gpt2._loaded.vocabulary._tokenizer.model.save(str(tmp_path))
    text = f"Café 123\n\n  x{BOS}y"
    assert pathsum.load(tmp_path).expand(text).tokens == gpt2.expand(text).tokens


@pytest.mark.parametrize("prompt", ["from 1732 to 17", "Age:\n", "It costs $", 'He said "'])
def test_a_set_of_answers_needs_its_spaces_only_where_they_belong(gpt2, prompt):
    years = [str(year) for year in range(10, 100)]
    assert gpt2.expand(prompt, years[40:], years[:40], bos=False).split("layer").notes == []
    with pytest.raises(PathsumError, match=r'" 50" far likelier.*49 more'):
        gpt2.expand("He turned", years[40:], years[:40])


def test_bos_is_noted_unless_the_tokenizer_adds_it_too(tmp_path):
    model = with_tokenizer(tmp_path, bos_token="<s>")
    assert '"<s>" was put first' in model.expand("a b").split("head").notes[0]
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert pathsum.load(tmp_path).expand("a b").split("head").notes == []


def test_several_tokens_are_refused_with_their_pieces_where_one_is_needed(gpt2):
    with pytest.raises(PathsumError, match=r'2 tokens \("Cl", "aire"\).*mean " Claire"'):
        gpt2.expand("I met Mary").swap(-1, "Claire")


def test_a_prompt_that_ends_in_a_space_gets_a_note(gpt2):
    assert "ends in a space" in str(gpt2.expand("I met ").split("head"))


def test_half_a_character_is_shown_as_bytes(gpt2):
    assert gpt2.expand("a 語", bos=False).tokens == ["a", " <0xE8>", "<0xAA>", "<0x9E>"]
    with pytest.raises(PathsumError, match="not UTF-8"):
        gpt2.expand("a \udce8")
