"""Messages name options as Python does, in backquotes. Here they become the flags of a command."""

import re

_OPTIONS = (
    "ablation|at|blank|chat|contrast|each|edges|faithfulness|holdout|key|matching|metric|mlp|pairs|prove|query|raw|"
    "refine|scale|seed|steps|top|vector"
)
# `prove=True`, `mlp="step"`, `matching=` and `key("L9H9")`
_OPTION = re.compile(rf'`({_OPTIONS})(?:=True|=|="([\w.]+)"|\("(\w+)"\))`')


def with_flags(text: str) -> str:
    def flag(option: re.Match[str]) -> str:
        value = option[2] or option[3]
        return f"--{option[1]} {value}" if value else f"--{option[1]}"

    return _OPTION.sub(flag, text).replace("`Model.expand_answer`", "--answer")
