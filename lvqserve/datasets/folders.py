"""A folder per class, with or without train/val/test above."""

import logging
import os
from pathlib import Path

from lvqserve.datasets.samples import (
    SPLIT_NAMES,
    WHOLE,
    Dataset,
    Samples,
    class_name,
    natural_order,
)
from lvqserve.errors import LvqError, some
from lvqserve.walk import Walk, is_hidden, looks_like_image

log = logging.getLogger(__name__)


def open_folders(root: Path, group_by_folder: bool) -> Dataset:
    splits = _split_folders(root) or {WHOLE: root}
    first = splits.get("train") or next(iter(splits.values()))
    return Dataset(
        {split: _list(folder, group_by_folder) for split, folder in splits.items()},
        natural_order(class_name(folder.name) for folder in _subfolders(first)) or None,
    )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if not is_hidden(e.name) and os.path.isdir(e))


def _split_folders(root: Path) -> dict[str, Path]:
    """`train` is a class, not a split, where it holds images itself and stands beside `car`."""
    folders = _subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    others = [folder.name for folder in folders if folder not in named]
    nested = [folder for folder in named if _subfolders(folder)]
    if not named or (others and (len(named) < 2 or not nested)):
        return {}
    splits: dict[str, Path] = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if splits.setdefault(split, folder) != folder:
            raise LvqError(f"{splits[split]} and {folder} both name the {split} split: keep one")
    if others:
        log.warning("Left out of %s, since they are not train, val or test: %s", root, some(others))
    return splits


def _list(root: Path, group_by_folder: bool) -> Samples:
    folders = _subfolders(root)
    if not folders:
        return Samples(str(root), [found.path for found in Walk([root])])
    paths, labels, groups = [], [], []
    for folder in folders:
        label = class_name(folder.name)
        for found in Walk([folder], avoid=[root]):
            subfolder, _, rest = found.path[len(str(folder)) + 1 :].partition(os.sep)
            paths.append(found.path)
            labels.append(label)
            groups.append(f"{label}/{subfolder}" if rest and group_by_folder else "")
    loose = sorted(
        str(entry)
        for entry in root.iterdir()
        if not is_hidden(entry.name) and entry not in folders and looks_like_image(str(entry))
    )
    if not paths:
        return Samples(str(root), loose)
    if group_by_folder and not any(groups):
        raise LvqError(f"cannot group by folder: the classes in {root} have no subfolders")
    return Samples(str(root), paths, labels, groups if group_by_folder else None, loose)
