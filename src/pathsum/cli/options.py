"""The groups of options that say what is asked. Most add some to another."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

import pathsum
from pathsum.cli.arguments import (
    Flag,
    Integer,
    LookedAt,
    Repeated,
    Text,
    Words,
    context_of,
    is_file,
    place,
    standard_input,
)
from pathsum.errors import PathsumError

_EXPLAINED = Group("What is explained", sort_key=1)
_OF_THE_PROMPT = Parameter(group=Group("How the prompt is read", sort_key=2))


@Parameter(name="*", group=Group("Dictionaries", sort_key=2.5))
@dataclass(frozen=True, kw_only=True)
class DictionaryFlags:
    """
    Parameters
    ----------
    dictionary
        Start paths at the features of a sparse autoencoder or transcoder: a folder or Hugging Face id
        that SAELens or sparsify saved, or a .npy file of directions. L8F12 is then feature 12 in layer
        8. Repeat it for other layers.
    site
        What it reconstructs, if its files do not say: R8 (the stream entering layer 8), M8 (that layer's
        MLP) or a hook's name. Give one for each dictionary.
    labels
        A JSON or CSV file of words for its features. Give one for each dictionary.
    any_model
        Use it although it was trained on another model.
    """

    dictionary: Repeated = ()
    site: Repeated = ()
    labels: Repeated = ()
    any_model: Flag = False

    def __post_init__(self) -> None:
        if self.any_model and not self.dictionary:
            raise PathsumError("--any-model goes with --dictionary. Give one, or leave it out.")
        for flag, given in (("--site", self.site), ("--labels", self.labels)):
            if given and len(given) != len(self.dictionary):
                raise PathsumError(
                    f"{flag} goes with --dictionary. Give it once for each, in the same order."
                )

    def load(self, model: "pathsum.Model") -> list[Any]:
        return [
            model.dictionary(source, site, labels=labels, any_model=self.any_model)
            for source, site, labels in zip_longest(self.dictionary, self.site, self.labels)
        ]


DICTIONARY_FLAGS = DictionaryFlags()


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class PromptFlags:
    """
    Parameters
    ----------
    no_bos
        Do not put the beginning-of-sequence token (BOS) before the prompt, though the model expects it.
    chat
        Wrap the prompt in the model's chat template.
    system
        A system message for the chat.
    opening
        The first words of the assistant's reply, which the target then continues.
    template_option
        A setting for the chat template, such as enable_thinking=false. Repeat for more.
    ids
        The prompt is token ids, such as "50256 464 3290", used as given.
    """

    no_bos: Annotated[Flag, _OF_THE_PROMPT] = False
    chat: Annotated[Flag, _OF_THE_PROMPT] = False
    system: Annotated[Text, _OF_THE_PROMPT] = None
    opening: Annotated[Text, _OF_THE_PROMPT] = None
    template_option: Annotated[Repeated, _OF_THE_PROMPT] = ()
    ids: Annotated[Flag, _OF_THE_PROMPT] = False

    @property
    def options(self) -> dict[str, Any]:
        """For the library."""
        messages = {"system": self.system, "opening": self.opening}
        chat = dict(map(_template_option, self.template_option))
        chat |= {key: text for key, text in messages.items() if text is not None}
        if self.ids and (chat or self.chat):
            raise PathsumError(
                "--ids are used as given, and a chat is made from text. Leave out --ids, or else "
                "--chat, --system, --opening and --template-option."
            )
        return {"bos": not self.no_bos, "chat": chat or self.chat}

    def prompt(self, text: str) -> str | list[int]:
        from pathsum.model.tokens import parse_ids

        text = standard_input() if text == "-" else text
        return parse_ids(text, "--ids was given") if self.ids else text


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class TargetFlags(PromptFlags):
    """
    Parameters
    ----------
    target
        The answer to explain, such as " Mary" or " New York" with its space, or an id such as "#5335".
        Repeat it for a set of them. The default is the model's own prediction. Commands that
        list paths also take a neuron or a feature, such as M10N2326.
    versus
        An answer whose value is subtracted from the target's. Repeat it for a set of them.
    at
        Where the prediction is made: a token, or a position. Positions count from 0, which is BOS if
        there is one, or from -1 at the end.
    raw
        With no --versus, the mean of all logits is subtracted from the target. This leaves it in.
    """

    target: Words = ()
    versus: Words = ()
    at: Annotated[str, Parameter(allow_leading_hyphen=True)] = "-1"
    raw: Flag = False

    @property
    def options(self) -> dict[str, Any]:
        sides = {"target": self.target or None, "versus": self.versus or None}
        return super().options | sides | {"at": place(self.at), "raw": self.raw}


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class ViewFlags(PromptFlags):
    """
    Parameters
    ----------
    mlp
        How paths treat MLPs. With carry, a path lists only heads, and its value includes what the MLPs
        do along the way. With source, each MLP's output starts paths. With step, paths list MLPs too.
    """

    mlp: Literal["carry", "source", "step"] = "carry"

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"mlp": self.mlp}

    def expand(self, model: "pathsum.Model", prompt: str) -> "pathsum.Expansion":
        return model.expand(self.prompt(prompt), **self.options)


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class FrozenFlags(TargetFlags, ViewFlags):
    pass


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class PairFlags(TargetFlags):
    """
    Parameters
    ----------
    contrast
        The prompt with some words changed, added or left out. Paths then explain the difference in the
        target, and can show what steers attention. An experiment takes its replacements from it.
    contrast_system
        The contrast's own system message, in a chat. With "" it gets none but any that the template
        writes. With no --contrast, the rest is the same as the prompt.
    blank
        Make the contrast by putting the mean embedding in place of these tokens: 10, 2..5,
        " Eiffel Tower" or all. Repeat for more.
    noise
        With --blank: keep those tokens, and add noise of this many times the embeddings' standard
        deviation. Causal tracing uses 3.
    """

    contrast: Text = None
    contrast_system: Text = None
    blank: Words = ()
    noise: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        contrast = None if self.contrast is None else self.prompt(self.contrast)
        options = super().options | {"contrast": contrast, "blank": list(self.blank) or None}
        options["noise"] = self.noise
        if self.contrast_system is not None:
            chat = options["chat"] if isinstance(options["chat"], dict) else {}
            options["chat"] = chat | {"contrast_system": self.contrast_system}
        return options


@Parameter(name="*", group=Group("An edit, or other weights", sort_key=1.5))
@dataclass(frozen=True, kw_only=True)
class ReplacementFlags:
    """
    Parameters
    ----------
    contrast_model
        Other weights of the same shapes, to compare with on the same tokens: a name, a folder,
        NAME@REVISION, or base for an adapter's own. An experiment takes its replacements from their run.
    ablation
        What takes the place of each site. The default is contrast if there is one, and otherwise zero.
        With set, add or remove, give --vector.
    vector
        A .npy file with one vector, as wide as the residual stream or as a head. It may instead have a
        row for each position of the site.
    scale
        Multiplies the vector or the share removed. For noise, its standard deviation. For a neuron or
        a feature, the number to set or add.
    seed
        The seed of the noise.
    """

    contrast_model: str | None = None
    ablation: (
        Literal["zero", "mean", "position_mean", "contrast", "noise", "set", "add", "remove"] | None
    ) = None
    vector: Path | None = None
    scale: float | None = None
    seed: Integer | None = None

    @property
    def options(self) -> dict[str, Any]:
        return vars(self) | {"vector": None if self.vector is None else _vector(self.vector)}


REPLACEMENT_FLAGS = ReplacementFlags()


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class PatchFlags(PairFlags, ViewFlags):
    replacement: ReplacementFlags = REPLACEMENT_FLAGS

    @property
    def options(self) -> dict[str, Any]:
        return super().options | self.replacement.options


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class ContrastFlags(PatchFlags):
    """
    Parameters
    ----------
    edit
        Sites as in patch, such as "L9H9, L9H6". Paths then explain the difference between the run with
        them replaced and the plain one, and show which heads respond.
    metric
        The target's logit, log-probability or probability, or with a contrast the KL divergence between
        the two predictions. The default is the logit, or the log-probability if an answer has several
        tokens.
    """

    edit: Repeated = ()
    metric: Literal["logit", "logprob", "prob", "kl"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {
            "edit": ", ".join(self.edit) if self.edit else None,
            "metric": self.metric,
        }


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class PathFlags(ContrastFlags):
    """
    Parameters
    ----------
    query
        In place of --target: explain why this head looks where it does, by the paths into its query.
    key
        The same, by the paths into the head's keys.
    source
        With --query or --key: the position or token that the head looks at.
    layer
        Read the target from the residual stream that enters this layer (the logit lens).
    """

    query: str | None = None
    key: str | None = None
    source: LookedAt = None
    layer: Integer | None = None
    dictionaries: DictionaryFlags = DICTIONARY_FLAGS

    def __post_init__(self) -> None:
        # Such as from a shell variable that was never set. It must not pass for an option left out.
        for flag, text in (("--query", self.query), ("--key", self.key), ("--from", self.source)):
            if text == "":
                wanted = "a position or a token" if flag == "--from" else "a head, such as L9H9"
                raise PathsumError(f"{flag} is empty. Give it {wanted}, or leave it out.")

    def path_options(self, model: "pathsum.Model") -> dict[str, Any]:
        """For the library, with any dictionaries loaded."""
        dictionaries = self.dictionaries.load(model)
        return self.options | {"layer": self.layer, "dictionary": dictionaries}


@Parameter(name="*", group=Group("A whole answer", sort_key=1.2))
@dataclass(frozen=True, kw_only=True)
class ReplyFlags:
    """
    Parameters
    ----------
    reply
        In place of --target: explain the log-probability of the model's own reply, as a whole.
    stretch
        Only this part of the reply, or of the target: some of its text, or positions such as @21..23.
    context
        A text file to put in the prompt, as in sources. The contrast is then the prompt without it.
    max_tokens
        The longest reply. The default is 128.
    """

    reply: Flag = False
    stretch: Text = None
    context: Annotated[Repeated, Parameter(allow_leading_hyphen=True)] = ()
    max_tokens: Integer | None = None

    @property
    def given(self) -> bool:
        return self != ReplyFlags()

    def expand(
        self,
        model: "pathsum.Model",
        prompt: Any,
        options: dict[str, Any],
        answer: str | None = None,
    ) -> "pathsum.AnswerExpansion":
        """`options` are those of `Model.expand`, whose target may be the answer."""
        options = dict(options)
        answers = [*(options.pop("target") or ()), *([] if answer is None else [answer])]
        if options.pop("versus") or answers[1:] or options.pop("at") != -1:
            raise PathsumError(
                "--reply, --stretch and --context are about one whole answer after the prompt. Give at "
                "most one --target, and leave out --versus and --at."
            )
        if answers and (self.reply or self.max_tokens is not None):
            raise PathsumError(
                "--reply and --max-tokens are for the model's own answer, and another was given. "
                "Leave out one or the other."
            )
        if self.context:
            options["context"] = context_of(self.context)
        if self.max_tokens is not None:
            options["max_tokens"] = self.max_tokens
        whole = model.expand_answer(prompt, *answers, **options)
        return whole if self.stretch is None else whole[self.stretch]


REPLY_FLAGS = ReplyFlags()


@Parameter(name="*", group=_EXPLAINED)
@dataclass(frozen=True, kw_only=True)
class ExpandFlags(PathFlags):
    """
    Parameters
    ----------
    answer
        In place of --target: text of several tokens, whose log-probabilities are explained in turn.
    """

    answer: Text = None
    whole: ReplyFlags = REPLY_FLAGS

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {
            "--target" if self.target else "--versus": bool(self.target or self.versus),
            "--answer": self.answer is not None,
            "--query": self.query is not None,
            "--key": self.key is not None,
        }
        if self.whole.given and (self.query or self.key):
            raise PathsumError(
                "--query and --key are about the prompt alone. Leave out --reply, --stretch, --context "
                "and --max-tokens."
            )
        aims = [flag for flag, is_given in given.items() if is_given]
        if len(aims) > 1:
            raise PathsumError(f"{' and '.join(aims)} each say what is explained. Give only one.")
        if self.source is not None and self.query is None and self.key is None:
            raise PathsumError("--from is what a head looks at. Give the head as --query or --key.")
        if self.answer is not None and self.at != "-1":
            raise PathsumError("--answer follows the whole prompt, so leave out --at.")

    def ask(
        self, model: "pathsum.Model", prompt: str, ask: Callable[["pathsum.Expansion"], Any]
    ) -> "pathsum.Result":
        from pathsum.questions.largest import Pieces

        options = self.path_options(model)
        if self.answer is not None or self.whole.given:
            whole = self.whole.expand(model, self.prompt(prompt), options, self.answer)
            return ask(whole) if self.answer is None else Pieces(list(map(ask, whole)))
        paths = model.expand(self.prompt(prompt), **options)
        if self.query:
            return ask(paths.query(self.query, source=place(self.source)))
        if self.key:
            return ask(paths.key(self.key, source=place(self.source)))
        return ask(paths)


@Parameter(name="*", group=Group("A file of prompts", sort_key=2.2))
@dataclass(frozen=True, kw_only=True)
class RowFlags:
    """
    Parameters
    ----------
    columns
        What a file's columns mean, as in prompt=sentence,target=good or "prompt={city} is in".
    multi_token
        Measure answers of several tokens by their whole log-probability, or by the first token at
        which the target and the versus part. The default is whole, except in some published layouts.
    """

    columns: Repeated = ()
    multi_token: Literal["first", "whole"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"columns": ",".join(self.columns) or None, "multi_token": self.multi_token}


PROMPT_FLAGS = PromptFlags()
PAIR_FLAGS = PairFlags()
PATCH_FLAGS = PatchFlags()
VIEW_FLAGS = ViewFlags()
FROZEN_FLAGS = FrozenFlags()
CONTRAST_FLAGS = ContrastFlags()
PATH_FLAGS = PathFlags()
EXPAND_FLAGS = ExpandFlags()
ROW_FLAGS = RowFlags()


def _template_option(text: str) -> tuple[str, Any]:
    """The value is JSON if it can be, and otherwise text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise PathsumError(
            f"--template-option is {text[:80]!r}, but it must be like enable_thinking=false."
        )
    # A template would take the text "False" for true.
    in_json = {"true": "true", "false": "false", "none": "null"}.get(value.lower(), value)
    try:
        return name, json.loads(in_json)
    except (ValueError, RecursionError):
        return name, value


def file_of(name: str | Path, flags: TargetFlags) -> Path:
    if flags.ids:
        raise PathsumError("--ids is for one prompt. In a JSON file, give each as a list of ids.")
    return Path(name)


def prompts_of(prompt: str, flags: TargetFlags) -> Any:
    return file_of(prompt, flags) if is_file(prompt) else flags.prompt(prompt)


def _vector(file: Path) -> Any:
    import numpy as np

    try:
        # Mapped, so that a wrong and huge file is refused by its shape without being read.
        return np.lib.format.open_memmap(file, "r")
    except (ValueError, SyntaxError, TokenError):  # The last two are for a damaged header.
        raise PathsumError(
            f"{file} is not an array of numbers. Write one with numpy.save."
        ) from None
