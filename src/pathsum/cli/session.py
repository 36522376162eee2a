"""What live mode answers. A request carries its whole question, and depends on no earlier one."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from pathsum.api import Expansion, Model
from pathsum.draw.page import page, page_data, ribbon_data, table_html
from pathsum.errors import check_count
from pathsum.questions.result import Result, plain
from pathsum.questions.view import View

# What each action needs besides the question, and what it may also be given.
DETAILS: dict[str, dict[str, type]] = {
    "explain": {},
    "open": {"pattern": str},
    "sum": {"pattern": str},
    "why": {"head": str, "to": int},
    "swap": {"position": int, "token": str},
    "ablate": {"site": str},
}
_MOST_MEMBERS = 10_000
_POSITIONS = re.compile(r"[-0-9.]*[0-9]([, ]+[-0-9.]*[0-9])*[, ]*")


class Question(NamedTuple):
    """The page's form. An empty field was left out."""

    prompt: str
    target: str
    versus: str
    mlp: str
    contrast: str = ""
    blank: str = ""
    metric: str = ""

    @property
    def sides(self) -> dict[str, Any]:
        given = {"target": self.target, "versus": self.versus, "metric": self.metric}
        return {key: text or None for key, text in given.items()}

    @property
    def other_run(self) -> dict[str, Any]:
        blank = self.blank.replace(",", " ").split() if is_positions(self.blank) else self.blank
        return {"contrast": self.contrast or None, "blank": blank or None}


def is_positions(text: str) -> bool:
    """Whether the field for a blank is like "2, 5..7". Otherwise it is words of the prompt."""
    return bool(_POSITIONS.fullmatch(text))


def is_request(action: str, asked: dict[str, Any]) -> bool:
    """Whether it has the fields that the page sends, each of its own type."""
    fields = dict.fromkeys(Question._fields, str) | {"shown": int} | DETAILS.get(action, {})
    given = Question._field_defaults | {"shown": 0} | asked
    return action in DETAILS and all(type(given.get(key)) is kind for key, kind in fields.items())


class Session:
    """Answers the page's questions, for one thread at a time. `options` go to every expansion."""

    def __init__(
        self, model: Model, first: Question, ribbons: int, options: dict[str, Any]
    ) -> None:
        self.model, self.ribbons, self.options = model, ribbons, options
        # A run is large and its page is small, so Back and Forward reach further than the runs kept.
        self._expand = lru_cache(maxsize=2)(self._expanded)
        self._explain = lru_cache(maxsize=8)(self._explained)
        self.page = page(self._explain(first))

    def answer(self, action: str, asked: dict[str, Any]) -> dict[str, Any]:
        question = Question(**{key: asked[key] for key in Question._fields if key in asked})
        if action == "explain":
            return self._explain(question)
        if action == "ablate":
            return {"html": table_html(self._ablation(question, asked["site"]), live=True)}
        paths, view = self._expand(question)
        if action == "open":
            check_count("shown", asked.get("shown", 0), _MOST_MEMBERS, least=0)
            return plain(view.open(asked["pattern"], asked.get("shown")))
        if action == "sum":
            picture = plain(ribbon_data(view.ribbons(asked["pattern"]), live=True))
            return picture | {"html": table_html(paths.sum(asked["pattern"]), live=True)}
        if action == "why":
            return {
                "html": table_html(paths.attention(asked["head"], to=asked["to"], top=5), live=True)
            }
        swapped = paths.swap(asked["position"], asked["token"], top=3)
        # The page shows the notes about the swap itself as warnings, above the tables.
        notes = [note for note in swapped.notes if note not in view.explained.notes]
        swapped.notes = [note for note in swapped.notes if note not in notes]
        return {"html": table_html(swapped, live=True), "notes": notes}

    def _expanded(self, question: Question) -> tuple[Expansion, View]:
        options = question.sides | question.other_run | self.options
        paths = self.model.expand(question.prompt, mlp=question.mlp, **options)
        return paths, View(paths._paths, self.ribbons)

    def _explained(self, question: Question) -> dict[str, Any]:
        _, view = self._expand(question)
        return page_data(view, live=True) | {"live": question._asdict()}

    def _ablation(self, question: Question, site: str) -> Result:
        """The site is taken from the contrast, or else zeroed. A blank is no prompt to take it from."""
        options = question.sides | self.options
        return self.model.patch(
            question.prompt, site, contrast=question.contrast or None, **options
        )
