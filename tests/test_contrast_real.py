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
