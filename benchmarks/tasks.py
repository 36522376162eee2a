"""Generated prompts, each with a contrast, for tasks whose circuits have been studied."""

import random
from collections.abc import Callable

Row = dict[str, object]

_NAMES = [
    "Jane",
    "Luke",
    "Ruth",
    "Adam",
    "Emma",
    "Carl",
    "Lisa",
    "Ryan",
    "Nina",
    "Eric",
    "Rose",
    "Jack",
    "Sara",
    "Tony",
    "Lucy",
    "Owen",
]
_WOMEN, _MEN = _NAMES[::2], _NAMES[1::2]
_PLACES = ["store", "garden", "station", "hospital", "school", "office"]
_THINGS = ["ring", "bone", "snack", "computer", "drink", "book"]
_EVENTS = ["war", "reign", "voyage", "dispute", "journey", "project", "treaty", "siege"]
_NOUNS = [
    "teacher",
    "doctor",
    "pilot",
    "farmer",
    "author",
    "senator",
    "driver",
    "painter",
    "student",
    "soldier",
]
_WORDS = [
    "cat",
    "lamp",
    "river",
    "seven",
    "blue",
    "fork",
    "stone",
    "cloud",
    "paper",
    "tiger",
    "window",
    "bread",
    "music",
    "green",
    "train",
    "glass",
    "horse",
    "candle",
    "winter",
    "silver",
]
_MORE_NAMES = ["Maria", "Kevin", "Laura", "Simon", "Alice", "Peter", "Grace", "Henry", "Diana"]
_MORE_NAMES += ["Frank", "Julia", "Oscar", "Helen", "Bruce", "Karen", "Derek", "Molly", "Victor"]
_MORE_NAMES += ["Nancy", "Roger", "Paula", "Keith", "Irene", "Scott", "Wendy", "Jason", "Clara"]
_MORE_PLACES = ["harbour", "library", "airport", "bakery", "museum", "stadium", "embassy", "farm"]
_MORE_THINGS = ["ladder", "violin", "ticket", "helmet", "candle", "map", "blanket", "camera", "key"]
# An indirect-object prompt is any opening with any ending, which makes 96 templates.
_OPENINGS = (
    "When {} and {} went to the {place},",
    "Then, {} and {} had a long talk at the {place}.",
    "While {} and {} were working at the {place},",
    "As {} and {} were leaving the {place},",
    "After {} and {} had toured the {place},",
    "{} and {} got lost on the way to the {place}. Later",
    "Friends {} and {} came across a {thing} at the {place}.",
    "Last spring, {} and {} spent a whole day at the {place}, and",
    "Since {} and {} both liked the {place},",
    "Before {} and {} could reach the {place},",
    "The neighbours {} and {} were thinking of a trip to the {place}.",
    "It was raining when {} and {} met outside the {place}, so",
)
_ENDINGS = (
    " {} gave a {thing} to",
    " {} passed the {thing} to",
    " {} handed a {thing} to",
    " {} decided to give a {thing} to",
    " {} wanted to lend the {thing} to",
    " {} offered a {thing} to",
    " {} showed the {thing} to",
    " {} brought a {thing} for",
)


def _pair(template: str, own: object, other: object, target: object, versus: object) -> Row:
    texts = {"prompt": template.format(own), "contrast": template.format(other)}
    return texts | {"target": target, "versus": versus}


def _indirect_object(choose: random.Random, *, flipped: bool) -> Row:
    receiver, giver, third = choose.sample(_NAMES + _MORE_NAMES, 3)
    words = {
        "place": choose.choice(_PLACES + _MORE_PLACES),
        "thing": choose.choice(_THINGS + _MORE_THINGS),
    }
    giving = choose.choice(_OPENINGS) + choose.choice(_ENDINGS)
    template = giving.format(*choose.sample([receiver, giver], 2), "{}", **words)
    return _pair(template, giver, receiver if flipped else third, f" {receiver}", f" {giver}")


def _greater_than(choose: random.Random) -> Row:
    century, year = choose.randint(11, 17), choose.randint(12, 88)
    template = (
        f"The {choose.choice(_EVENTS)} lasted from the year {century}{{}} to the year {century}"
    )
    years = [f"{number:02}" for number in range(100)]
    return _pair(template, year, "01", years[year + 1 :], years[: year + 1])


def _agreement(choose: random.Random) -> Row:
    subject, other = choose.sample(_NOUNS, 2)
    between = f"{choose.choice(['near', 'behind', 'beside'])} the {other}{choose.choice(['', 's'])}"
    sides = choose.sample([(subject, " is"), (subject + "s", " are")], 2)
    (own, target), (changed, versus) = sides
    return _pair(f"The {{}} {between}", own, changed, target, versus)


def _pronoun(choose: random.Random) -> Row:
    sides = choose.sample([(choose.choice(_WOMEN), " she"), (choose.choice(_MEN), " he")], 2)
    (own, target), (changed, versus) = sides
    kind = f"{choose.choice(['great', 'good', 'kind', 'busy'])} {choose.choice(_NOUNS)}"
    return _pair(f"So {{}} is a really {kind}, isn't", own, changed, target, versus)


def _induction(choose: random.Random) -> Row:
    *words, other = choose.sample(_WORDS, 7)
    template = " " + " ".join([*words[:2], "{}", *words[3:], *words[:3]])
    return _pair(template, words[2], other, f" {words[3]}", f" {words[4]}")


TASKS: dict[str, Callable[[random.Random], Row]] = {
    "indirect object, third name": lambda choose: _indirect_object(choose, flipped=False),
    "indirect object, flipped": lambda choose: _indirect_object(choose, flipped=True),
    "greater than": _greater_than,
    "agreement": _agreement,
    "pronoun": _pronoun,
    "induction": _induction,
}


def rows(task: str, count: int, tokens: Callable[[str], list[int]]) -> list[Row]:
    """Different rows whose prompt and contrast are equally long for this tokenizer."""
    choose, found = random.Random(0), {}
    while len(found) < count:
        row = TASKS[task](choose)
        own, other = tokens(row["prompt"]), tokens(row["contrast"])
        single = isinstance(row["target"], list) or len(tokens(row["target"] + row["versus"])) == 2
        if len(own) == len(other) and single:
            found[row["prompt"]] = row
    return list(found.values())
