"""The options that bring in a sparse dictionary, or some directions."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from cyclopts import Group, Parameter

import pathsum
from pathsum.cli.arguments import Flag, Repeated
from pathsum.errors import PathsumError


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
