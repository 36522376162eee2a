"""Generated prompts for the indirect-object task, and its circuit as Wang et al. (2022) found it."""

import random

CLASSES = {
    "previous token": "L2H2 L4H11",
    "duplicate token": "L0H1 L3H0 L0H10",
    "induction": "L5H5 L6H9 L5H8 L5H9",
    "S-inhibition": "L7H3 L7H9 L8H6 L8H10",
    "name mover": "L9H9 L9H6 L10H0",
    "negative name mover": "L10H7 L11H10",
    "backup name mover": "L9H0 L9H7 L10H1 L10H2 L10H6 L10H10 L11H2 L11H9",
}
HEADS = {head: kind for kind, heads in CLASSES.items() for head in heads.split()}
LINKS = [
    ("previous token", "K", "induction"),
    ("duplicate token", "V", "S-inhibition"),
    ("induction", "V", "S-inhibition"),
    ("induction", "K", "S-inhibition"),
    ("S-inhibition", "Q", "name mover"),
    ("name mover", None, "logits"),
    ("negative name mover", None, "logits"),
    ("backup name mover", None, "logits"),
]

_NAMES = (
    "Jane Luke Ruth Adam Emma Carl Lisa Ryan Nina Eric Rose Jack Sara Tony Lucy Owen Grace Henry"
)
_TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "Then, {} and {} had a long talk at the {place}. {} passed the {thing} to",
    "While {} and {} were working at the {place}, {} handed a {thing} to",
)


def prompts(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Each contrast has three unrelated names, as in the paper."""
    choose, rows = random.Random(seed), []
    for index in range(count):
        receiver, giver, *others = choose.sample(_NAMES.split(), 5)
        words = {
            "place": choose.choice(["store", "garden", "station", "hospital"]),
            "thing": choose.choice(["ring", "bone", "snack", "computer"]),
        }
        template, pair = (
            _TEMPLATES[index % 3],
            (receiver, giver) if index % 2 else (giver, receiver),
        )
        texts = {
            "prompt": template.format(*pair, giver, **words),
            "contrast": template.format(*others, **words),
        }
        rows.append(texts | {"target": " " + receiver, "versus": " " + giver})
    return rows


def published(circuit) -> tuple[int, int, int]:
    """How many published heads and classes are among a result's top 30, and links among its edges."""
    found = [HEADS[row.name] for row in circuit[:30] if row.name in HEADS]
    links = {
        (HEADS.get(e.sender), e.kind, HEADS.get(e.receiver, e.receiver)) for e in circuit.edges
    }
    return len(found), len(set(found)), len(links & set(LINKS))
