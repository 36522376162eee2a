"""Messages name options as Python does, in backquotes. Here they become the flags of a command."""

import re
import shlex

_OPTIONS = (
    "ablation|any_model|at|blank|chat|columns|contrast|dictionary|each|edges|faithfulness|groups|"
    "holdout|key|neurons|"
    "layer|matching|metric|mlp|multi_token|pairs|prove|query|raw|refine|scale|seed|site|steps|top|vector"
)
# `prove=True`, `mlp="step"`, `matching=` and `key("L9H9")`
_OPTION = re.compile(rf'`({_OPTIONS})(?:=True|=|="([^"`]+)"|\("(\w+)"\))`')
_OTHERS = {"`bos=False`": "--no-bos", "`pairs=False`": "--no-pairs"}


def with_flags(text: str) -> str:
    def flag(option: re.Match[str]) -> str:
        name, value = "--" + option[1].replace("_", "-"), option[2] or option[3]
        return f"{name} {shlex.quote(value)}" if value else name

    for in_python, in_shell in _OTHERS.items():
        text = text.replace(in_python, in_shell)
    return _OPTION.sub(flag, text)
