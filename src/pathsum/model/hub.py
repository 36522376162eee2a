"""A repository on the Hugging Face hub, and its cache.

Files that are lacking are fetched at the commit that is cached, so that a model is never a mixture
of two. Each listing is kept in the cache. So a model that is whole loads with no network, and one
that lacks a file, such as its adapter, is never taken for a model that has none.
"""

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from pathsum.errors import PathsumError

Answer = TypeVar("Answer")

# Whatever a repository was fetched for, one of these came with it.
_FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer.json", "vocab.json")
_LISTING_SECONDS = 3
# Folders of a repository's cache. Recent releases of huggingface_hub keep listings in the second.
# Those reach into every subfolder, which ours do not, so we only read there.
_OUR_LISTINGS, _THEIR_LISTINGS = "pathsum-listings", "trees"


class Hub:
    """Each file is downloaded when it is first asked for."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision
        self.unknown: list[str] = []  # optional files of which neither cache nor hub could tell
        self._failure: Exception | None = None  # why the hub is no longer asked
        self._snapshot = self._cached_snapshot()
        self._was_cached = self._snapshot is not None
        self._pinned = self._was_cached  # whether the hub is asked for the snapshot's own commit
        self._cache = Path(constants.HF_HUB_CACHE) / repo_folder_name(
            repo_id=repo, repo_type="model"
        )
        self._listed: list[str] | None = None  # what the hub has just listed

    @property
    def commit(self) -> str | None:
        """The cache keeps each commit in a folder of that name."""
        return self._snapshot.name if self._snapshot else None

    @property
    def at_hand(self) -> Collection[str]:
        """The files that need no download."""
        files = self._snapshot.iterdir() if self._snapshot else ()
        return [file.name for file in files if file.is_file()]

    @property
    def names(self) -> Collection[str]:
        """All files if the hub will list them, and otherwise those at hand."""
        if not isinstance(self._listing, Exception):
            return self._listing
        if self._snapshot is None:
            raise self.explain(self._listing)
        return self.at_hand

    def has(self, name: str, *, optional: bool = False) -> bool:
        """A cached model does without an `optional` file if nothing says that there is one."""
        if self._snapshot:
            known = try_to_load_from_cache(self.repo, name, revision=self.commit)
            if known is not None:
                return isinstance(known, str)
        if not isinstance(self._listing, Exception):
            return name in self._listing
        if self._failure is None:
            try:
                self._download(name)
                return True
            except PathsumError:
                raise
            except Exception as error:  # The hub lets its HTTP library's own errors through.
                if _status(error) == 404 and not _is_refusal(error):
                    return False
                self._failure = error
        if not (optional and self._was_cached):
            raise self.explain(self._failure)
        if self._ever_had(name):
            raise self.explain(self._failure, name)
        self.unknown.append(name)
        return False

    def file(self, name: str) -> Path:
        if self._snapshot and (self._snapshot / name).is_file():
            return self._snapshot / name
        if self._failure is not None:
            raise self.explain(self._failure, name)
        try:
            return self._download(name)
        except PathsumError:
            raise
        except Exception as error:
            raise self.explain(error, name) from None

    @cached_property
    def _listing(self) -> Collection[str] | Exception:
        """The files, or why they were not listed. Each can still be asked for by name."""
        if self.commit in self._kept_listings:
            return self._kept_listings[self.commit]
        try:
            self._listed = self._ask(self._list)
        except Exception as error:
            silent = _status(error) is None
            if _is_refusal(error) or (silent and self._was_cached):
                self._failure = error
            return error
        self._keep_listing()
        return self._listed

    def _list(self, revision: str) -> list[str]:
        # HfApi's own listing has no time limit, and retries for 23 s where there is no network.
        if constants.HF_HUB_OFFLINE:
            raise OfflineModeIsEnabled
        url = f"{constants.ENDPOINT}/api/models/{self.repo}/tree/{quote(revision, safe='')}"
        names = []
        while url:
            page = get_session().get(url, headers=build_hf_headers(), timeout=_LISTING_SECONDS)
            hf_raise_for_status(page)
            names += [entry["path"] for entry in page.json() if entry["type"] == "file"]
            url = page.links.get("next", {}).get("url", "")
        return names

    def _download(self, name: str) -> Path:
        file = Path(self._ask(lambda revision: hf_hub_download(self.repo, name, revision=revision)))
        if self._snapshot not in (None, file.parent):
            raise PathsumError(
                f"{self} has a new commit, and the files in the cache are from one that the hub "
                "no longer gives. Load it again, and all will come from the new one."
            )
        if self._snapshot is None:
            self._snapshot = file.parent
            self._keep_listing()
        return file

    def _ask(self, request: Callable[[str], Answer]) -> Answer:
        if self._pinned and self.commit:
            try:
                return request(self.commit)
            except RevisionNotFoundError:
                self._pinned = False  # Its history was squashed, or a mirror knows only branches.
        return request(self.revision or "main")

    def _keep_listing(self) -> None:
        """Under its commit, or under its branch for as long as the commit is not certain."""
        if self._listed is None:
            return
        commit = self.commit if self._pinned or not self._was_cached else None
        name = quote(commit or self.revision or "main", safe="")
        with suppress(OSError):  # A cache that is shared may be read-only.
            # huggingface_hub takes a repository with no folder of snapshots for a damaged one.
            for folder in ("snapshots", _OUR_LISTINGS):
                (self._cache / folder).mkdir(parents=True, exist_ok=True)
            file = self._cache / _OUR_LISTINGS / f"{name}.json"
            file.write_text(json.dumps({"files": self._listed}))

    @cached_property
    def _kept_listings(self) -> dict[str, list[str]]:
        """By commit or branch. A damaged one is passed over, so the hub is asked again."""
        listings = {}
        for folder in (_THEIR_LISTINGS, _OUR_LISTINGS):
            for file in (self._cache / folder).glob("*.json"):
                with suppress(OSError, ValueError, LookupError, TypeError):
                    names = json.loads(file.read_bytes())["files"]
                    listings[file.stem] = [name for name in names if "/" not in name]
        return listings

    def _ever_had(self, name: str) -> bool:
        """At any commit. A link counts even if the file that it led to has been deleted."""
        listed = any(name in names for names in self._kept_listings.values())
        snapshots = (self._cache / "snapshots").iterdir()
        return listed or any(os.path.lexists(snapshot / name) for snapshot in snapshots)

    def _cached_snapshot(self) -> Path | None:
        try:
            for name in _FIRST_FILES:
                found = try_to_load_from_cache(self.repo, name, revision=self.revision)
                if isinstance(found, str):
                    return Path(found).parent
        except HFValidationError:
            raise PathsumError(
                f"{self.repo[:200]!r} is neither a folder nor a valid hub id."
            ) from None
        return None

    def explain(self, error: BaseException, name: str | None = None) -> PathsumError:
        error, status = _cause(error), _status(error)
        on_disk = isinstance(error, OSError) and not isinstance(error, ConnectionError)
        if isinstance(error, GatedRepoError):
            cause = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        elif isinstance(error, RevisionNotFoundError):
            cause = "that revision does not exist. Give a branch, a tag or a commit"
        elif status in (401, 403, 404):
            cause = (
                f"the hub answered {status}. Check the name and the revision; if the model is "
                "private or gated, run `hf auth login`"
            )
        elif status == 429:
            cause = (
                "the hub answered 429, for too many requests. Try again in a few minutes; "
                "`hf auth login` raises the limit"
            )
        elif status is not None:
            cause = f"the hub answered {status}. Try again later, or give a local folder"
        elif on_disk and (fault := getattr(error, "strerror", None)):
            cause = f"{fault}. Free some space, or set HF_HOME to a folder you can write to"
        elif constants.HF_HUB_OFFLINE:
            cause = "it is not in the cache and HF_HUB_OFFLINE is set. Unset it, or give a folder"
        else:
            cause = (
                f"it is not in the cache and the hub did not answer ({type(error).__name__}). "
                "Check the connection, or give a local folder"
            )
        which = f" ({name})" if name else ""
        return PathsumError(f"{self}{which} could not be fetched: {cause}.")

    def __str__(self) -> str:
        return self.repo + (f" at {self.revision}" if self.revision else "")


def _cause(error: BaseException) -> BaseException:
    """A failed download is reported as a file that is not in the cache, with the reason inside."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _is_refusal(error: BaseException) -> bool:
    """Whether it is about the whole repository, so that no other file would fare better."""
    return isinstance(_cause(error), RepositoryNotFoundError | RevisionNotFoundError)
