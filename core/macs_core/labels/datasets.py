"""Finds the images and labels of a dataset, pairs them, and loads one split."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from macs_core.errors import MacsError, require, require_choice
from macs_core.labels.encoding import MEMBRANE_NM, MEMBRANE_PX, SAY_HOW
from macs_core.labels.evidence import Evidence
from macs_core.labels.files import read_label_image
from macs_core.labels.reading import Source, read_labels
from macs_core.preprocessing.survey import survey
from macs_core.preprocessing.view import View
from macs_core.preprocessing.viewpoint import MEMBRANES, has_bright_membranes
from macs_core.progress import log
from macs_core.types import MEMBRANE, Array, Bytes, PathLike
from macs_core.volumes import Volume, image_files, open_volume, pixel_size_nm

SPLITS = ("train", "val", "test")
RAW_NAMES = ("raw", "images", "image", "em")
MASK_NAMES = ("membranes", "masks", "mask")
ID_NAMES = ("labels", "label", "ids")
MAX_PIXELS = 10**9
"""A split is held in memory, at a few bytes a pixel."""
VAL_SHARE = 0.15
GROUP_PX = 1 << 25
USUAL_NM = 4.0
"""Labels with finer pixels than this are checked at a larger scale."""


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
    membranes: str
    """Dark or bright, in the images as they are stored."""
    neurons: Array | None = None
    """(z, y, x), if the dataset is a stack whose ids follow each neuron through its sections."""

    @property
    def digest(self) -> str:
        """Of the images and labels as they were read."""
        pixels = hashlib.sha256()
        for section in self.sections:
            pixels.update(section.grey.tobytes() + section.label.tobytes())
        return pixels.hexdigest()


def load_dataset(
    path: PathLike,
    split: str,
    pixel_size: float | None = None,
    membranes: str = "auto",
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

    require_choice("--membranes", membranes, MEMBRANES)
    whole, size = survey(volumes), pixel_size_nm(volumes[0], pixel_size)
    if membranes == "bright" or (membranes == "auto" and has_bright_membranes(volumes, whole)):
        log.info("%s has bright membranes, so its images are inverted.", folder)
        whole = whole.inverted()
    places, names, saved = [], [], []
    for raw, label in pairs:
        view = View(raw, whole)
        single = label.shape[0] == 1 and Path(label.name).is_file()
        for z in raw.box.z:
            box = raw.box.section(z)
            values = read_label_image(Path(label.name)) if single else label.read_channels(box)[0]
            grey = view.read(box).grey[: raw.shape[1], : raw.shape[2]]
            places.append((raw, z))
            names.append(label.name if label.shape[0] == 1 else f"Section {z} of {label.name}")
            saved.append(
                (values, Evidence(grey, resampling=max(1.0, USUAL_NM / (size or USUAL_NM))))
            )
    width_px = membrane_width_px or (MEMBRANE_NM / size if size else MEMBRANE_PX)
    masks = _decode(saved, names, width_px, folder)
    sections = [Section(*p, e.grey, m) for p, (_, e), m in zip(places, saved, masks, strict=True)]
    return Dataset(
        root.name, sections, size, has_splits, whole.membranes, _neurons(folder, volumes)
    )


def _neurons(folder: Path, images: list[Volume]) -> Array | None:
    """Ids that were numbered in each section by itself seldom agree with the next section's."""
    entries = [p for p in sorted(folder.iterdir()) if p.name.lower().split(".")[0] in ID_NAMES]
    if len(images) > 1 or images[0].shape[0] == 1 or not entries:
        return None
    labels = open_volume(entries[0], stored=True)
    ids = labels.read_channels(labels.box)
    if (
        ids.shape != images[0].shape
        or ids.dtype.kind == "f"
        or len(np.unique(ids[:, ::4, ::4])) <= 6
    ):
        return None
    both = (ids[1:] > 0) & (ids[:-1] > 0)
    continued, coherent = (ids[1:] == ids[:-1])[both], (ids[..., 1:] == ids[..., :-1]).mean()
    return ids if continued.sum() > both.sum() / 2 and coherent > 0.8 else None


def _decode(
    saved: list[tuple[Array, Evidence]], names: list[str], width_px: float, folder: Path
) -> list[Bytes]:
    """In groups, since working out an encoding takes many times the memory of the images."""
    masks, problems = [], []
    count = 1 + sum(evidence.grey.size for _, evidence in saved) // GROUP_PX
    for group in np.array_split(np.arange(len(saved)), min(count, len(saved))):
        fresh = [(saved[i][0], replace(saved[i][1])) for i in group]
        for i, reading in zip(
            group, read_labels(fresh, Source(complete=True, width_px=width_px)), strict=True
        ):
            if reading.label is None:
                # A dataset has no --encoding, so the remedy is another.
                problems.append(f"\n- {names[i]} {reading.problem.partition(SAY_HOW)[0]}")
            else:
                masks.append(reading.label)
    require(
        not problems,
        f"In {folder} it is unclear which value marks membrane. Save these labels with 255 for "
        "membrane and 0 for the rest, or give --membranes dark or bright to say how the images "
        f"show them.{''.join(problems[:20])}",
    )
    require(
        any((mask == MEMBRANE).any() for mask in masks),
        f"In the labels of {folder}, nothing is marked.",
    )
    return masks


def load_train_and_val(
    path: PathLike, pixel_size: float | None, membranes: str, membrane_width_px: float | None
) -> tuple[Dataset, list[Section]]:
    """Without a val folder, the last sections are held out: neighbours are too alike to mix."""
    train = load_dataset(path, "train", pixel_size, membranes, membrane_width_px)
    if (Path(path) / "val").is_dir():
        return train, load_dataset(path, "val", pixel_size, membranes, membrane_width_px).sections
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
        return [(open_volume(raw), open_volume(labels, stored=True))]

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
    return [
        (open_volume(path), open_volume(theirs[key], stored=True)) for key, path in ours.items()
    ]
