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
    split_named_in,
)
from lvqserve.errors import LvqError, some
from lvqserve.walk import Walk, is_hidden, looks_like_image

log = logging.getLogger(__name__)


def open_folders(root: Path, group_by_folder: bool) -> Dataset:
    splits = _split_folders(root, group_by_folder) or {WHOLE: root}
    first = splits.get("train") or next(iter(splits.values()))
    return Dataset(
        {split: _list(folder, group_by_folder) for split, folder in splits.items()},
        natural_order(class_name(folder.name) for folder in _subfolders(first)) or None,
    )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(e for e in folder.iterdir() if not is_hidden(e.name) and os.path.isdir(e))


def _loose_images(folder: Path) -> list[str]:
    files = (str(e) for e in folder.iterdir() if not is_hidden(e.name) and not os.path.isdir(e))
    return sorted(filter(looks_like_image, files))


def _split_folders(root: Path, group_by_folder: bool) -> dict[str, Path]:
    """Folders such as `train` or `seg_test`. Beside `car`, a `train` of images is a class."""
    folders = _subfolders(root)
    named = {folder: split for folder in folders if (split := split_named_in(folder.name))}
    plain = all(f.name.lower() in SPLIT_NAMES for f in folders)
    nested = any(len(_subfolders(folder)) > 1 and not _loose_images(folder) for folder in named)
    if not plain and not (nested and (len(named) > 1 or not group_by_folder)):
        return {}
    splits: dict[str, Path] = {}
    for folder, split in named.items():
        if splits.setdefault(split, folder) != folder:
            raise LvqError(f"{splits[split]} and {folder} both name the {split} split: keep one")
    others = [folder.name for folder in folders if folder not in named]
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
    loose = _loose_images(root)
    if not paths:
        return Samples(str(root), loose)
    if group_by_folder and not any(groups):
        raise LvqError(f"cannot group by folder: the classes in {root} have no subfolders")
    return Samples(str(root), paths, labels, groups if group_by_folder else None, loose)
