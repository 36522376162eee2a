"""how much of the difference between two prompts of unequal length is `length`"""

import statistics

import pathsum

from contrast import NAMES
from harness import report

# A prompt, with [its own words|the contrast's], then the target and the versus.
PAIRS = {
    "another name": """
        The capital of [South Korea|Egypt] is the city of; Seoul; Cairo
        People in [Saudi Arabia|Brazil] mostly speak; Arabic; Portuguese
        [Leonardo da Vinci|Mozart] was a famous; painter; composer
        The currency of [the United Kingdom|Japan] is the; pound; yen
        [Serena Williams|Messi] plays the sport of; tennis; soccer
        [The Golden Gate Bridge|Big Ben] is in the city of; San; London
        She grew up in [Buenos Aires|Moscow], so she speaks fluent; Spanish; Russian
        [Bill Gates|Zuckerberg] is the founder of; Microsoft; Facebook
        A [polar bear|camel] lives in the; Arctic; desert
        After the [nursing assistant|mechanic] finished the shift,; she; he
    """,
    "a negation": """
        The food was [not |]good, and the service was; terrible; excellent
        I am [not |]happy today. I feel; sad; great
        He [did not pass|passed] the exam, so he was; disappointed; delighted
        A robin is [not |]a; fish; bird
        The test [did not work|worked], so the team was; disappointed; happy
        She [has never liked|likes] dogs. She thinks they are; dangerous; cute
        The door was [not |]locked, so we could; open; not
        It is [no longer |]raining, so the ground is; dry; wet
        The hotel was [anything but |]clean. I would; never; definitely
        Tom [can not|can] swim, so he; stayed; jumped
    """,
    "number, with other words": """
        The [keys to the old wooden|key to the] cabinet; are; is
        [All of the children|The child] in the garden; were; was
        The [reports that the manager wrote|report] last week; have; has
        [My brother and his wife|My brother]; live; lives
        [Several new students|A student] from the college; are; is
        The [dogs next door|dog] always; bark; barks
        [Both of these answers|This answer]; are; is
        The [women in the photograph|woman] hurt; themselves; herself
        [Hundreds of protesters|One protester] outside the court; were; was
        [The mayor and the governor|The mayor]; have; has
    """,
    "a word added": """
        She bought a [bright red |]car. Its colour was; red; black
        The [frozen |]lake was perfect for; skating; swimming
        He ordered a [vegetarian |]burger made of; beans; beef
        They met on a [cold winter |]day, and it began to; snow; rain
        The [female |]pilot said that; she; he
        I took the [night |]train and arrived in the; morning; afternoon
        We watched a [horror |]film, and it was really; scary; funny
        My [French |]neighbour comes from; Paris; London
        The [former |]president; was; is
        It was a [very expensive |]watch, made of; gold; plastic
    """,
    "a sentence added": """
        [The ferry to Malta left at noon. |]It was sailing to; Malta; the
        [Anna is a surgeon. |]Every day she goes to the; hospital; gym
        [The password is tiger. |]Please enter the password:; tiger; password
        [It had snowed all night. |]The streets were; white; busy
        [Peter lost his wallet. |]He felt; terrible; great
        [We are in Rome. |]The language here is; Italian; English
        [The shop closes at five. |]It will shut at; five; midnight
        [I have two cats. |]My favourite animals are; cats; dogs
        [Yesterday was Monday. |]Today is; Tuesday; Friday
        [The box is full of apples. |]Inside the box there are; apples; two
    """,
}


def share(model: pathsum.Model, row: str) -> float | None:
    """|length| / (|length| + |input|). None if this tokenizer gives both the same length."""
    text, target, versus = row.strip().split(";")
    before, _, rest = text.partition("[")
    words, _, after = rest.partition("]")
    prompt, contrast = (before + each + after for each in words.split("|"))
    result = model.expand(prompt, target, versus, contrast=contrast).sum("input > ...")
    if result.alignment is None:
        return None
    return abs(result.length) / (abs(result.length) + abs(float(result)))


def main() -> None:
    for name in NAMES:
        model, everything = pathsum.load(name, device="cpu"), []
        for kind, rows in PAIRS.items():
            found = [share(model, row) for row in rows.strip().splitlines()]
            shares = [each for each in found if each is not None]
            everything += shares
            median = f"median {statistics.median(shares):.0%}"
            report(f"{name.partition('/')[2]}, {len(shares)} pairs: {kind}", median)
        quartiles = ", ".join(f"{each:.0%}" for each in statistics.quantiles(everything))
        most = f"over half in {sum(each > 0.5 for each in everything)}"
        report(
            f"{name.partition('/')[2]}, all {len(everything)} pairs", f"quartiles {quartiles}", most
        )
