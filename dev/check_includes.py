"""Checks that includes point one way, as docs/architecture.md describes: scripts/python.sh dev/check_includes.py"""

import graphlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer includes only itself, earlier ones, and the headers directly in kernels/.
LAYERS = [
    ["lib/base"],
    ["lib/formats"],
    ["dataloader.h", "tokenizer.h"],
    ["lib/ranks"],
    ["lib/state"],
    ["lib/hf"],
    ["lib/report"],
    ["lib/run"],
    ["train_qwen.cu"],
]
DEPTHS = {place: depth for depth, places in enumerate(LAYERS) for place in places}
C_SUFFIXES = {".c", ".h", ".cu", ".cuh"}
SOURCE_SUFFIXES = C_SUFFIXES | {".cc", ".cpp", ".hpp", ".py", ".sh"}


def place_of(file: Path) -> str:
    """Its folder, or at the top level its name."""
    return str(file.parent if len(file.parts) > 1 else file)


def may_include(place: str, other: str) -> bool:
    if other in (place, "kernels"):
        return True
    if place.startswith("kernels/cuda"):
        return other == "kernels/cuda/common"
    return place in DEPTHS and other in DEPTHS and DEPTHS[other] <= DEPTHS[place]


def includes_of(root: Path, file: Path) -> Iterator[Path]:
    """The project's own files, found as the compiler finds them."""
    for name in re.findall(r'(?m)^\s*#\s*include\s*["<](.+?)[">]', (root / file).read_text("utf-8")):
        found = [path for path in (file.parent / name, Path(name)) if (root / path).is_file()]
        if found:
            yield Path(os.path.normpath(found[0]))


def faults(root: Path) -> Iterator[str]:
    paths = sorted([*root.glob("*"), *root.glob("lib/**/*"), *root.glob("kernels/**/*")])
    needs: dict[Path, set[Path]] = {}  # between the modules of lib/: x.c and x.h are one
    for file in (path.relative_to(root) for path in paths if path.suffix in SOURCE_SUFFIXES):
        if place_of(file) not in DEPTHS and file.parts[0] != "kernels":
            yield f"{file}: no source file belongs there. Move it into one of the folders of dev/check_includes.py."
            continue
        module = file.with_suffix("")
        for included in includes_of(root, file) if file.suffix in C_SUFFIXES else ():
            if not may_include(place_of(file), place_of(included)):
                yield f"{file}: must not include {included}"
            elif file.parts[0] == "lib" and included.with_suffix("") != module:
                needs.setdefault(module, set()).add(included.with_suffix(""))
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as circle:
        yield "these modules include one another: " + " -> ".join(map(str, reversed(circle.args[1])))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
