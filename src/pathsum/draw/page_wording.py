"""Messages name options as Python does, in backquotes. A page has only its own fields to offer."""

import re

_FIELDS = {
    "target": "Target",
    "versus": "Versus",
    "contrast": "Contrast",
    "blank": "Blank",
    "metric": "Metric",
    "mlp": "MLPs",
    "matching": "Pattern",
}
# `prove=True`, `mlp="step"`, `matching=` and `key("L9H9")`
_OPTION = re.compile(r'`(\w+)(?:="([^"`]+)"|=\w*|\("\w+"\))`')
_SENTENCE_END = re.compile(r"(?<=\.)(?=\s+[A-Z`])")


def for_page(text: str, *, live: bool) -> str:
    """Advice that cannot be followed on the page is left out. The first sentence says what is wrong."""
    fields = _FIELDS if live else {}

    def field(option: re.Match[str]) -> str:
        name = fields.get(option[1], option[1])
        return f'{name} "{option[2]}"' if option[2] else name

    first, *advice = _SENTENCE_END.split(text)
    usable = [one for one in advice if all(name in fields for name, _ in _OPTION.findall(one))]
    return _OPTION.sub(field, "".join([first, *usable]))
