"""A repository on the Hugging Face hub, and its cache.

Files that are lacking are fetched at the commit that is cached, so that a model is never a mixture
of two. huggingface_hub makes every request. Two things are done here instead:

- The cache is read, by its documented layout. The library's own reader imports an HTTP client,
  which a model that is whole does not need.
- Each listing is kept in the cache, as only the library's recent releases keep any. So a model that
  is whole loads with no network, and one that lacks a file, such as its adapter, is never taken for
  a model that has none.
"""

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub  # Each of its functions is imported when it is first used.
from huggingface_hub import constants

from pathsum.errors import PathsumError

Reply = TypeVar("Reply")

# Whatever a folder was fetched for, one of these came with it.
_FIRST_FILES = (
    *("config.json", "adapter_config.json", "cfg.json", "params.npz", "params.safetensors"),
    *("tokenizer.json", "vocab.json", "tokenizer.model"),
)
_LISTING_SECONDS = 3
# Folders of a repository's cache. huggingface_hub's listings say more of a file than we are told.
_OUR_LISTINGS, _THEIR_LISTINGS = "pathsum-listings", "trees"


class Hub:
    """A repository, or one folder of it. Each file is downloaded when it is first asked for."""

    def __init__(self, repo: str, revision: str | None = None, folder: str = "") -> None:
        self.repo, self.revision = repo, revision
        self.unknown: list[str] = []  # optional files of which neither cache nor hub could tell
        self._folder = PurePosixPath(folder)
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
        self.commit = self._cached_commit()
        self._was_cached = self.commit is not None
        self._pinned = self._was_cached  # whether the hub is asked for that commit by name
        self._failure: Exception | None = None  # why the hub is no longer asked

    @property
    def at_hand(self) -> Collection[str]:
        """The files that need no download."""
        files = self._snapshot(self.commit).iterdir() if self.commit else ()
        return [file.name for file in files if file.is_file()]

    @property
    def names(self) -> Collection[str]:
        """All files if the hub will list them, and otherwise those at hand."""
        if not isinstance(self._listing, Exception):
            return [name for name in self._listing if "/" not in name]
        if self.commit is None:
            raise self._refusal(self._listing)
        return self.at_hand

    def folders_with(self, name: str) -> list[str]:
        listed = () if isinstance(self._listing, Exception) else self._listing
        return sorted(file.rpartition("/")[0] for file in listed if file.endswith(f"/{name}"))

    def has(self, name: str, *, optional: bool = False) -> bool:
        """A cached model does without an `optional` file if nothing says that there is one."""
        if self.commit:
            if (self._snapshot(self.commit) / name).is_file():
                return True
            # huggingface_hub leaves this mark after a 404.
            if (self._cache / ".no_exist" / self.commit / self._folder / name).is_file():
                return False
        if not isinstance(self._listing, Exception):
            return name in self._listing
        if self._failure is None:
            try:
                self._download(name)
                return True
            except PathsumError:
                raise
            except Exception as error:  # The hub lets its HTTP library's own errors through.
                if _status(error) == 404 and not _is_final(error):
                    return False
                self._failure = error
        if not (optional and self._was_cached):
            raise self._refusal(self._failure)
        if self._ever_had(name):
            raise self._refusal(self._failure, name)
        self.unknown.append(name)
        return False

    def file(self, name: str) -> Path:
        if self.commit and (file := self._snapshot(self.commit) / name).is_file():
            return file
        if self._failure is not None:
            raise self._refusal(self._failure, name)
        try:
            return self._download(name)
        except PathsumError:
            raise
        except Exception as error:
            raise self._refusal(error, name) from None

    def __str__(self) -> str:
        return str(self.repo / self._folder) + (f" at {self.revision}" if self.revision else "")

    def _snapshot(self, commit: str) -> Path:
        return self._cache / "snapshots" / commit / self._folder

    def _cached_commit(self) -> str | None:
        commit = self.revision or "main"
        with suppress(OSError, ValueError):  # A commit stands for itself.
            commit = (self._cache / "refs" / commit).read_text()
        is_cached = any(os.path.isfile(self._snapshot(commit) / name) for name in _FIRST_FILES)
        return commit if is_cached else None

    def _download(self, name: str) -> Path:
        within = self._folder / name
        file = Path(self._ask(partial(huggingface_hub.hf_hub_download, self.repo, str(within))))
        commit = file.parents[len(within.parts) - 1].name
        if self.commit not in (None, commit):
            raise PathsumError(
                f"{self} has a new commit, and the files in the cache are from one that the hub "
                "no longer gives. Load it again, and all will come from the new one."
            )
        self.commit = commit
        return file

    def _ask(self, request: Callable[..., Reply]) -> Reply:
        if self._pinned:
            try:
                return request(revision=self.commit)
            except Exception as error:
                if not _is(error, "RevisionNotFoundError"):
                    raise
                self._pinned = False  # Its history was squashed, or a mirror knows only branches.
        return request(revision=self.revision or "main")

    @cached_property
    def _listing(self) -> Collection[str] | Exception:
        """The files at any depth, or why they were not listed. Each can still be asked for."""
        if self.commit in self._kept_listings:
            return self._kept_listings[self.commit]
        # list_repo_files has no time limit, and retries for 23 s where there is no network.
        request = partial(huggingface_hub.model_info, self.repo, timeout=_LISTING_SECONDS)
        try:
            info = self._ask(request)
        except Exception as error:
            # A download would retry as long. Each HTTP library names these errors in this way.
            unreachable = type(error).__name__.startswith("Connect")
            silent = _status(error) is None
            if _is_final(error) or unreachable or (silent and self._was_cached):
                self._failure = error
            return error
        if not info.siblings:  # Every repository has a file, so this mirror leaves them out.
            return LookupError()
        files = [sibling.rfilename for sibling in info.siblings]
        with suppress(OSError):  # A cache that is shared may be read-only.
            # huggingface_hub takes a repository with no folder of snapshots for a damaged one.
            for folder in ("snapshots", _OUR_LISTINGS):
                (self._cache / folder).mkdir(parents=True, exist_ok=True)
            kept = self._cache / _OUR_LISTINGS / f"{PurePosixPath(str(info.sha)).name}.json"
            kept.write_text(json.dumps({"files": files}))
        return self._within_folder(files)

    @cached_property
    def _kept_listings(self) -> dict[str, list[str]]:
        """By commit. A damaged one is passed over, so the hub is asked again."""
        listings = {}
        for folder in (_THEIR_LISTINGS, _OUR_LISTINGS):
            for file in (self._cache / folder).glob("*.json"):
                with suppress(OSError, ValueError, LookupError, TypeError):
                    listings[file.stem] = self._within_folder(
                        json.loads(file.read_bytes())["files"]
                    )
        return listings

    def _within_folder(self, files: Collection[str]) -> list[str]:
        paths = map(PurePosixPath, files)
        return [str(p.relative_to(self._folder)) for p in paths if p.is_relative_to(self._folder)]

    def _ever_had(self, name: str) -> bool:
        """At any commit. A link counts even if the file that it led to has been deleted."""
        listed = any(name in names for names in self._kept_listings.values())
        commits = os.listdir(self._cache / "snapshots")
        return listed or any(os.path.lexists(self._snapshot(commit) / name) for commit in commits)

    def _refusal(self, error: BaseException, name: str | None = None) -> PathsumError:
        if _is(error, "HFValidationError"):
            return PathsumError(f"{self.repo[:200]!r} is neither a folder nor a valid hub id.")
        which = f" ({name})" if name else ""
        return PathsumError(f"{self}{which} could not be fetched: {_reason(_cause(error))}.")


def _reason(error: BaseException) -> str:
    status = _status(error)
    if _is(error, "GatedRepoError"):
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    if _is(error, "RevisionNotFoundError"):
        return "that revision does not exist. Give a branch, a tag or a commit"
    if status in (401, 403, 404):
        return (
            f"the hub answered {status}. Check the name and the revision; if the model is "
            "private or gated, run `hf auth login`"
        )
    if status == 429:
        return (
            "the hub answered 429, for too many requests. Try again in a few minutes; "
            "`hf auth login` raises the limit"
        )
    if status is not None:
        return f"the hub answered {status}. Try again later, or give a local folder"
    if isinstance(error, OSError) and not isinstance(error, ConnectionError) and error.strerror:
        return f"{error.strerror}. Free some space, or set HF_HOME to a folder you can write to"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache and HF_HUB_OFFLINE is set. Unset it, or give a folder"
    return (
        f"it is not in the cache and the hub did not answer ({type(error).__name__}). "
        "Check the connection, or give a local folder"
    )


def _is(error: BaseException, name: str) -> bool:
    """Whether it is that error of huggingface_hub's. Importing one imports the HTTP client."""
    from huggingface_hub import utils

    return isinstance(error, getattr(utils, name))


def _cause(error: BaseException) -> BaseException:
    """A failed download is reported as a file that is not in the cache, with the reason inside."""
    if _is(error, "LocalEntryNotFoundError") and error.__cause__:
        return error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _is_final(error: BaseException) -> bool:
    """Whether it is about the whole repository, so that no other file would fare better."""
    cause = _cause(error)
    return _is(cause, "RepositoryNotFoundError") or _is(cause, "RevisionNotFoundError")
