"""Fetches models and data sets from the Hugging Face hub."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub import errors

from chatdata.errors import InputError, RunError
from chatdata.folders import data_files, files_in

REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)


def offline() -> bool:
    return bool(huggingface_hub.constants.HF_HUB_OFFLINE)


def snapshot(name: str, revision: str | None, **options: Any) -> Path:
    what = f"{name} at revision {revision}" if revision else name
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, local_files_only=offline(), **options))
    except errors.GatedRepoError:  # a kind of RepositoryNotFoundError
        raise InputError(
            f"{what}: gated. Accept its terms on its page on the hub, and set HF_TOKEN to a token of that account."
        ) from None
    except REFUSALS as error:
        raise InputError(
            f"{what}: not on the hub, or private. Check the name and the revision, or set HF_TOKEN. "
            f"({str(error).strip().splitlines()[0]})"
        ) from None
    except Exception as error:  # the library's HTTP client, and so the types of its errors, differ by version
        raise RunError(f"{what}: the download failed: {' '.join(str(error).split())}") from None


def listed_patterns(card: Path, name: str, subset: str | None, split: str) -> list[str] | None:
    """The files that a data set's card lists for a split; None if it lists no files at all."""
    try:
        configs = (huggingface_hub.metadata_load(card) or {}).get("configs") if card.exists() else None
        subsets = {config["config_name"]: config for config in configs or []}
    except Exception as error:  # YAML's errors, and whatever a wrong shape raises
        raise InputError(f"{card}: its `configs` cannot be read ({error}). Name the files themselves.") from None
    if not subsets and not subset:
        return None
    defaults = [
        key for key, config in subsets.items() if config.get("default") or key == "default" or len(subsets) == 1
    ]
    config = subsets.get(subset or next(iter(defaults), None))
    if config is None:
        raise InputError(f"--subset: expected one of {name}'s ({', '.join(subsets) or 'it has none'}), found {subset}")
    prefix = config["data_dir"].rstrip("/") + "/" if config.get("data_dir") else ""
    entries = config.get("data_files")
    if not entries:
        return [prefix + pattern for pattern in conventional_patterns(split)]
    splits: dict[str, list[str]] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        key, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(key, []).extend([paths] if isinstance(paths, str) else paths)
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}. Choose from: {', '.join(splits)}.")
    return [prefix + path.removeprefix("./") for path in splits[split]]


def conventional_patterns(split: str) -> list[str]:
    return [f"{before}{split}{after}" for before in ("", "*[-_./]") for after in ("[-./]*", "_[0-9]*")]


def dataset_files(
    name: str, subset: str | None, split: str, revision: str | None, passed_over: list[Path]
) -> list[Path]:
    """One split's files. `name` is a data set on the hub, or a folder that is laid out like one."""

    def fetch(patterns: list[str], ignored: list[str] | None = None) -> Path:
        if Path(name).is_dir():
            return Path(name)
        return snapshot(name, revision, repo_type="dataset", allow_patterns=patterns, ignore_patterns=ignored)

    def matching(patterns: list[str], ignored: list[str] | None = None) -> list[Path]:
        folder = fetch(patterns, ignored)

        def matches(path: Path, globs: list[str]) -> bool:
            return any(fnmatch(path.relative_to(folder).as_posix(), glob) for glob in globs)

        wanted = [path for path in files_in(folder) if matches(path, patterns) and not matches(path, ignored or [])]
        found = data_files(wanted)
        passed_over.extend(sorted(set(wanted) - set(found)))
        return found

    listed = listed_patterns(fetch(["README.md"]) / "README.md", name, subset, split)
    patterns = [
        re.sub(r"\*\*/?", "*", pattern) for pattern in listed or conventional_patterns(split)
    ]  # * spans folders
    files = matching(patterns)
    if not files and not listed and split == "train":  # files that name no split are for training
        others = [
            pattern
            for other in ("test", "validation", "valid", "val", "dev", "eval")
            for pattern in conventional_patterns(other)
        ]
        files = matching(["*.json*", "*.parquet", "*.arrow", "*.[ct]sv*"], others) or matching(["*.txt*"], others)
    if not files:
        raise InputError(f"{name} has no JSONL, JSON, parquet, Arrow, CSV, TSV or text file for the split {split!r}")
    return files
