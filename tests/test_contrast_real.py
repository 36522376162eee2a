"""Contrasts on real weights. The figures are from an independent prototype, in float32."""

import pytest

from enumeration import values_of

MARY = "When Mary and John went to the store, John gave a drink to"
FLIPPED = MARY.replace("John gave", "Mary gave")
RIVER = " cat lamp river seven blue fork cat lamp river"
FRANCE = "The capital of France is the city of"


@pytest.fixture(scope="module")
def flipped(gpt2):
    return gpt2.expand(MARY, " Mary", " John", contrast=FLIPPED)


def test_the_indirect_object_circuit_is_among_the_largest_paths(flipped):
    assert flipped.total == pytest.approx(5.8403, abs=1e-3)
    assert abs(flipped.error) < 1e-3
    assert float(flipped.sum("input > head:V{0,}")) == pytest.approx(1.1400, abs=1e-3)
    assert values_of(flipped.top(6)) == pytest.approx(
        {
            "input@10 > L8H10:V@14": 0.5676,
            "input@10 > L5H5:Q@10 > L8H6:V@14 > L9H9:Q@14": 0.4828,
            "input@10 > L7H9:V@14": 0.3385,
            "input@10 > L11H10:V@14": 0.2750,
            "input@10 > L6H9:Q@10 > L8H6:V@14 > L9H9:Q@14": 0.2580,
            "input@10 > L5H5:Q@10 > L8H10:V@14 > L9H9:Q@14": 0.2184,
        },
        abs=1e-3,
    )


def test_all_paths_through_the_circuits_steps(flipped):
    expected = {
        "L10H7:Q@14": -2.4778,
        "L9H9:Q@14": 1.8032,
        "L8H10:V@14": 1.7203,
        "L8H6:V@14": 1.5199,
        "L5H5:Q@10": 1.3895,
        "L3H0:Q@10": 0.8708,
    }
    sums = flipped.sum(*(f"... > {step} > ..." for step in expected))
    assert [row.value for row in sums] == pytest.approx(list(expected.values()), abs=1e-3)
    first = flipped.explain().steps[0]
    assert (first.name, first.value) == ("L10H7:Q@14", pytest.approx(-2.4778, abs=1e-3))


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"contrast": FLIPPED, "target": " Mary", "metric": "logprob"}, 2.9768),
        ({"contrast": FLIPPED, "target": " Mary", "versus": " John", "metric": "prob"}, 1.0304),
        ({"contrast": FLIPPED, "metric": "kl"}, 1.7913),
        ({"blank": 10, "target": " Mary", "versus": " John"}, 2.515),
    ],
)
def test_the_totals_of_other_metrics_and_of_a_blank(gpt2, options, total):
    paths = gpt2.expand(MARY, **options)
    assert paths.total == pytest.approx(total, abs=1e-3)
    assert abs(paths.error) < 1e-3


@pytest.mark.parametrize(
    ("where", "positions"),
    [(" store", [8]), (" gave a drink", [11, 12, 13]), ("all", range(1, 15))],
)
def test_a_blank_is_placed_by_its_text_and_spares_bos(gpt2, where, positions):
    paths = gpt2.expand(MARY, " Mary", blank=where)
    assert paths.contrast == [
        "<blank>" if j in positions else t for j, t in enumerate(paths.tokens)
    ]


def test_induction_is_a_previous_token_head_into_a_key(gpt2):
    paths = gpt2.expand(RIVER, " seven", " blue", contrast=RIVER.replace(" river", " stone", 1))
    assert paths.total == pytest.approx(5.3047, abs=1e-3)
    assert abs(paths.error) < 1e-3
    expected = {"input@3 > L4H11:V@4 > L6H9:K@9": 0.2061}
    assert values_of(paths.top(1)) == pytest.approx(expected, abs=1e-3)


def test_one_head_moves_the_country_to_its_capital(real_model):
    contrast = FRANCE.replace("France", "Italy")
    paths = real_model("smollm2-135m").expand(FRANCE, " Paris", " Rome", contrast=contrast)
    assert paths.total == pytest.approx(13.8206, abs=1e-3)
    assert abs(paths.error) < 1e-3
    assert values_of(paths.top(1)) == pytest.approx({"input@4 > L23H4:V@8": 8.4828}, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "prompt", "contrast", "sides", "values", "largest"),
    [
        (
            "gpt2",
            FRANCE.replace("France", "New Zealand"),
            FRANCE,
            (" Wellington", " Paris"),
            (15.5209, 12.8961, 2.6248),
            {"L9H8:V": 8.9448},
        ),
        (
            "gpt2",
            "The film was not good. It was",
            "The film was good. It was",
            (" bad", " great"),
            (4.6820, 3.4876, 1.1943),
            {"L7H5:V": 2.0321},
        ),
        (
            "gpt2",
            MARY,
            MARY.replace("John gave", "the waiter gave"),
            (" Mary", " John"),
            (1.8438, 1.7120, 0.1318),
            {"L10H7:Q": -1.2708},
        ),
        (
            "smollm2-135m",
            "The keys to the old wooden cabinet",
            "The key to the cabinet",
            (" are", " is"),
            (9.2041, 8.6756, 0.5285),
            {"L26H0:V": 4.6802},
        ),
    ],
)
def test_prompts_of_unequal_length(real_model, name, prompt, contrast, sides, values, largest):
    paths = real_model(name).expand(prompt, *sides, contrast=contrast, bos=name == "gpt2")
    sources = paths.split("source")
    assert [paths.total, sources["token"].value, sources.length] == pytest.approx(values, abs=1e-3)
    assert values_of(paths.split("through,port", top=1)) == pytest.approx(largest, abs=1e-3)


def test_heads_make_up_for_the_name_movers(gpt2):
    paths = gpt2.expand(MARY, " Mary", " John", edit="L9H9:O, L9H6:O, L10H0:O")
    expected = {
        "L10H7:Q": 1.3819,
        "L11H10:Q": -0.8941,
        "L11H2:Q": 0.7077,
        "L10H10:Q": 0.3817,
        "L10H2:Q": 0.3514,
    }
    assert paths.total == pytest.approx(-0.0670, abs=1e-3)
    assert values_of(paths.split("through,port", top=5)) == pytest.approx(expected, abs=1e-3)


def test_a_fine_tune_against_its_base(real_model):
    """The prototype kept the norms' gains apart. Here they count with the heads and the MLPs."""
    tuned, base = real_model("smollm2-135m-instruct"), real_model("smollm2-135m")
    chat = "<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\n"
    for prompt, sides, total, parts in (
        (chat, ("I", "Who"), 11.3094, [0.33, 3.05 + 5.88 + 0.30, 1.76]),
        ("The capital of France is", (" Paris", " the"), 1.5942, [0.43, 0.37 - 0.89 - 0.10, 1.78]),
    ):
        paths = tuned.expand(prompt, *sides, contrast_model=base)
        assert paths.total == pytest.approx(total, abs=1e-3)
        found = paths.sum("input > ...", "weights > (head|mlp) > ...", "weights")
        assert [row.value for row in found] == pytest.approx(parts, abs=0.015)


def test_a_chat_with_and_without_a_system_message(real_model):
    model, question = real_model("smollm2-135m-instruct"), "What is the capital of France?"
    chats = {"system": "Answer in one word."}, True
    paths = model.expand(question, "Paris", chat=chats[0] | {"contrast_system": ""})
    assert paths.ends == pytest.approx(
        [model.expand(question, "Paris", chat=c).total for c in chats], abs=1e-3
    )
    assert float(paths.sum("input@user > ...")) == 0


def test_unlikely_tokens_are_not_lost_in_rounding_a_log_probability(gpt2):
    """Some processors' libraries add up a few rows' products one after another, in float32."""
    asked = "Q: Who sells what?\nA:", " Ann sells pears."
    paths = gpt2.expand_answer(*asked, context="Ann sells pears. It rains.")["pears."]
    assert abs(paths.top(1).error) < 2e-5 * abs(paths.total)
