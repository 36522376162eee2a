"""A stored run, read with no model and no prompts."""

import os
from collections.abc import Iterator
from pathlib import Path

from pathsum.errors import PathsumError
from pathsum.many.run_format import Outcome, not_a_run
from pathsum.many.run_tables import SUFFIXES, FinishedRun
from pathsum.many.store import SUFFIX, Folder
from pathsum.questions.means import Means, means_of


def open_run(path: str | os.PathLike[str]) -> Means:
    """The means of a run that `Model.run` stored, with its `options` and whether it is `finished`.

    Args:
        path: The .parquet or .csv file. Or the folder OUTPUT.partial of a run that has stopped or is
            still going, for the prompts that are done so far.
    """
    if not isinstance(path, str | os.PathLike):
        raise PathsumError(f"A stored run is opened by its path, not by a {type(path).__name__}.")
    place = Path(path)
    if os.path.isdir(place):
        return _unfinished(Folder(place))
    if not os.path.isfile(place):
        if os.path.isdir(f"{place}{SUFFIX}"):
            raise PathsumError(
                f"The run of {place} has not finished. Its own command resumes it. For the prompts "
                f"that are done so far, open {place}{SUFFIX}."
            )
        raise PathsumError(f"There is no file {place}. Give the output of a run.")
    if place.suffix.lower() not in SUFFIXES:
        raise PathsumError(f"{place} is not a stored run, which ends in {' or '.join(SUFFIXES)}.")
    run = FinishedRun(place)
    notes = [] if run.numbered else [unchecked_rows(place, prompts_known=False)]
    result = means_of(run.setting, run.outcomes(), notes)
    result.finished, result.options = True, run.setting.options
    return result


def unchecked_rows(place: Path, *, prompts_known: bool) -> str:
    lost = "a lost row" if prompts_known else "a lost prompt, a lost row"
    return (
        f"{place} was stored in format 1, which has no check on each row. Each prompt's rows add up "
        f"as they should, but {lost} or a change that upsets no sum would not show."
    )


def _unfinished(folder: Folder) -> Means:
    setting, chunks = folder.read(), folder.chunks()
    notes = [] if folder.checked else [unchecked_rows(folder.path, prompts_known=True)]

    def outcomes() -> Iterator[Outcome]:
        usable = False
        for chunk in chunks:
            for outcome in folder.load(chunk) or ():
                if outcome.revision not in setting.options["revisions"]:
                    raise not_a_run(folder.path, f"chunk {chunk} is from another run")
                usable = usable or outcome.total is not None
                yield outcome
        if not usable:
            raise PathsumError(
                f"{folder.path} has no prompt's results yet. Let its run go on first."
            )

    result = means_of(setting, outcomes(), notes)
    result.finished, result.options = False, setting.options
    return result
