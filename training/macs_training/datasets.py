"""Finds the images and labels of a dataset, pairs them, and loads one split."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macs_deploy.core.errors import MacsError, require, require_choice
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import PathLike
from macs_deploy.core.progress import log
from macs_deploy.core.survey import survey
from macs_deploy.core.types import Bytes
from macs_deploy.core.volumes import Volume, image_files, open_volume, pixel_size_nm
from macs_training.labels import MEMBRANE_NM, MEMBRANE_PX, decode_labels

SPLITS = ("train", "val", "test")
RAW_NAMES = ("raw", "images", "image", "em")
MASK_NAMES = ("membranes", "masks", "mask")
ID_NAMES = ("labels", "label", "ids")
MAX_PIXELS = 10**9
VAL_SHARE = 0.15


@dataclass(frozen=True)
class Section:
    """One labelled image."""

    volume: Volume
    z: int
    grey: Bytes
    """Normalised."""
    label: Bytes


@dataclass(frozen=True)
class Dataset:
    name: str
    sections: list[Section]
    pixel_size_nm: float | None
    has_splits: bool


def load_dataset(
    path: PathLike,
    split: str,
    pixel_size: float | None = None,
    contrast: str = "auto",
    membrane_width_px: float | None = None,
) -> Dataset:
    """A dataset without split folders is loaded whole, whatever `split` says.

    Given `membrane_width_px`, membranes are drawn from the neuron ids even if there are masks.
    """
    require_choice("--split", split, SPLITS)
    root = Path(path).resolve()
    require(root.is_dir(), f"{root} is not a folder. A dataset is a folder with raw and labels.")
    has_splits = any((root / name).is_dir() for name in SPLITS)
    folder = root / split if has_splits else root
    require(folder.is_dir(), f"{root} has no {split} folder.")
    pairs = _pairs(
        _find(folder, RAW_NAMES),
        _find(folder, ID_NAMES + MASK_NAMES if membrane_width_px else MASK_NAMES + ID_NAMES),
    )
    for raw, label in pairs:
        require(
            raw.shape == label.shape,
            f"{label.name} has the shape {label.shape}, but {raw.name} has {raw.shape}.",
        )
    volumes = [raw for raw, _ in pairs]
    total = sum(volume.box.size for volume in volumes)
    require(total <= MAX_PIXELS, f"{folder} has {total:,} px, past the limit of {MAX_PIXELS:,}.")

    whole = survey(volumes, contrast=contrast)
    if whole.bright_membranes:
        log.info("%s has bright membranes, so its images are inverted.", folder)
    places, greys, labels = [], [], []
    for raw, label in pairs:
        feed = Feed(raw, whole)
        for z, values in enumerate(label.read(label.box, colour=True)):
            places.append((raw, z))
            greys.append(feed.tile(raw.box.section(z)).grey[: raw.shape[1], : raw.shape[2]])
            labels.append(values)
    size = pixel_size_nm(volumes[0], pixel_size)
    masks = decode_labels(
        labels,
        greys,
        membrane_width_px or (MEMBRANE_NM / size if size else MEMBRANE_PX),
        str(folder),
    )
    sections = [Section(*p, g, m) for p, g, m in zip(places, greys, masks, strict=True)]
    return Dataset(root.name, sections, size, has_splits)


def load_train_and_val(
    path: PathLike, pixel_size: float | None, contrast: str, membrane_width_px: float | None
) -> tuple[Dataset, list[Section]]:
    """Without a val folder, the last sections are held out: neighbours are too alike to mix."""
    train = load_dataset(path, "train", pixel_size, contrast, membrane_width_px)
    if (Path(path) / "val").is_dir():
        return train, load_dataset(path, "val", pixel_size, contrast, membrane_width_px).sections
    sections = train.sections
    if len(sections) == 1:
        only = sections.pop()
        cut = round(len(only.grey) * (1 - VAL_SHARE))
        for rows in (np.s_[:cut], np.s_[cut:]):
            sections.append(Section(only.volume, only.z, only.grey[rows], only.label[rows]))
    val = [sections.pop() for _ in range(max(1, round(VAL_SHARE * len(sections))))]
    return train, val


def _find(folder: Path, names: tuple[str, ...]) -> Path:
    """The entry with the first of `names` that occurs, with or without a suffix."""
    entries = sorted(folder.iterdir())
    for name in names:
        if found := [p for p in entries if p.name.lower().split(".")[0] == name]:
            require(len(found) == 1, f"{folder} has both {found[0].name} and {found[-1].name}.")
            return found[0]
    raise MacsError(f"{folder} has no folder or stack named {' or '.join(names)}.")


def _pairs(raw: Path, labels: Path) -> list[tuple[Volume, Volume]]:
    """Two folders of images are paired by name, so their sizes and numbers may vary."""
    images, masks = (image_files(p) if p.is_dir() else [] for p in (raw, labels))
    if not (images and masks):
        return [(open_volume(raw), open_volume(labels))]

    by_number = not {p.stem for p in images} & {p.stem for p in masks}

    def keyed(paths: list[Path]) -> dict[object, Path]:
        found: dict[object, Path] = {}
        for path in paths:
            key = tuple(map(int, re.findall(r"\d+", path.stem))) if by_number else path.stem
            require(key not in found, f"{path} and {found.get(key)} stand for the same image.")
            found[key] = path
        return found

    ours, theirs = keyed(images), keyed(masks)
    for side, other, folder in ((ours, theirs, labels), (theirs, ours, raw)):
        for key, path in side.items():
            require(key in other, f"{path} has no partner in {folder}.")
    return [(open_volume(path), open_volume(theirs[key])) for key, path in ours.items()]
