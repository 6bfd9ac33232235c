"""Finds the data among the files of a folder, and lists the others, so that the summary can name them."""

import glob
import os
import re
from pathlib import Path

from chatdata.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
COMPRESSIONS = re.compile(r"\.(gz|zst|zstd)$")
# What `datasets` keeps beside the data. Its caches are other versions of the same rows.
BOOKKEEPING = re.compile(r"dataset_infos?\.json|dataset_dict\.json|cache-\w+\.arrow")
NOTES = re.compile(r"readme|licen[cs]e", re.I)


def suffix_of(path: Path) -> str:
    return Path(COMPRESSIONS.sub("", path.name.lower())).suffix


def files_in(folder: Path) -> list[Path]:
    """At any depth, in name order, without hidden ones."""
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def is_bookkeeping(path: Path) -> bool:
    return bool(BOOKKEEPING.fullmatch(path.name)) or (path.name == "state.json" and any(path.parent.glob("*.arrow")))


def data_files(paths: list[Path]) -> list[Path]:
    """Text files count only where there is nothing else: beside chats they are as likely to be notes."""
    rows = [path for path in paths if suffix_of(path) in SUFFIXES and not is_bookkeeping(path)]
    return rows or [path for path in paths if suffix_of(path) == ".txt" and not NOTES.match(path.name)]


def in_folder(folder: Path, passed_over: list[Path]) -> list[Path]:
    present = files_in(folder)
    found = data_files(present)
    if (folder / "dataset_dict.json").exists():  # its other splits are there to be held out
        splits = {path.parent.name for path in found}
        if len(splits) > 1 and "train" not in splits:
            raise InputError(f"{folder} holds the splits {', '.join(sorted(splits))}. Name the folder of one.")
        found = [path for path in found if len(splits) == 1 or path.parent.name == "train"]
    passed_over += sorted(set(present) - set(found))
    return found


def find_files(pattern: str, passed_over: list[Path]) -> list[Path]:
    """A file, a folder or a glob, as a list of files."""
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not names:
        raise InputError(f"{pattern}: no such file or folder")
    found = [file for path in map(Path, names) for file in (in_folder(path, passed_over) if path.is_dir() else [path])]
    if not found:
        raise InputError(f"{pattern}: expected files named *{', *'.join(SUFFIXES)} or *.txt (or .gz, .zst), found none")
    return list(dict.fromkeys(found))  # ** matches a folder and the files in it
