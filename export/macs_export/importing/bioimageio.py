"""bioimage.io packages (formats 0.4 and 0.5) that have ONNX weights."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from macs_core.errors import MacsError, explained, require
from macs_core.types import Array
from macs_core.volumes.spacing import nanometres
from macs_export.importing.inputs import Affine

DESCRIPTIONS = ("bioimageio.yaml", "rdf.yaml")
MAX_BYTES = 2 << 30


@dataclass(frozen=True)
class Package:
    graph: Path
    preprocessing: list[dict[str, Any]]
    ends_in_sigmoid: bool
    """Its description applies a sigmoid to the graph's output."""
    licence: str | None
    pixel_size_nm: float | None


def is_package(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".zip", ".yaml", ".yml")


def weight_files(description: Path) -> list[Path]:
    """Those that a description outside any archive refers to, as far as they exist."""
    with explained(f"Cannot read the bioimage.io package {description}"):
        weights = yaml.safe_load(description.read_bytes())["weights"].get("onnx") or {}
        entries = filter(None, (weights, weights.get("external_data")))
        return list(filter(Path.is_file, (description.parent / str(e["source"]) for e in entries)))


def read_package(path: Path, scratch: Path) -> Package:
    with explained(f"Cannot read the bioimage.io package {path}"):
        is_zip, is_folder = path.suffix.lower() == ".zip", path.is_dir()
        root = zipfile.Path(path) if is_zip else path if is_folder else path.parent
        names = DESCRIPTIONS if is_zip or is_folder else (path.name,)
        found = [root / name for name in names if (root / name).is_file()]
        require(found, f"{path} is no bioimage.io package: it has no {' or '.join(DESCRIPTIONS)}.")
        description = yaml.safe_load(found[0].read_bytes())
        weights = description["weights"].get("onnx")
        require(
            weights,
            f"{path} has {', '.join(description['weights'])} weights only, whose loading would "
            "run code. It needs ONNX weights.",
        )
        files = []
        for entry in filter(None, (weights, weights.get("external_data"))):
            name = str(entry["source"]).removeprefix("./")
            require(
                ".." not in Path(name).parts and not Path(name).anchor and (root / name).is_file(),
                f"The weights {name} are not inside {path}. Download the whole package.",
            )
            with (root / name).open("rb") as file:
                data = file.read(MAX_BYTES)
            require(len(data) < MAX_BYTES, f"{name} is past the limit of 2 GiB.")
            files.append(scratch / Path(name).name)
            files[-1].write_bytes(data)

        source, result = description["inputs"][0], description["outputs"][0]
        x = next((a for a in source["axes"] if isinstance(a, dict) and a.get("id") == "x"), {})
        return Package(
            files[0],
            source.get("preprocessing") or [],
            any(_kind(step) == "sigmoid" for step in result.get("postprocessing") or []),
            description.get("license"),
            nanometres(x.get("scale"), x.get("unit")),
        )


def apply_preprocessing(steps: list[dict[str, Any]], scale: Affine, greys: Array) -> Affine:
    """Statistics that the package takes from each input come from `greys`, its own tissue."""
    for step in steps:
        kind, given, x = _kind(step), step.get("kwargs") or {}, scale(greys)
        eps = float(given.get("eps", 1e-6))
        if kind == "scale_linear":
            scale = scale.then(_numbers(given.get("gain", 1)), _numbers(given.get("offset", 0)))
        elif kind in ("zero_mean_unit_variance", "fixed_zero_mean_unit_variance"):
            mean, std = (
                _numbers(given[n]) if given.get(n) is not None else getattr(x, n)()
                for n in ("mean", "std")
            )
            scale = scale.standardised(mean, std + eps * (not kind.startswith("fixed")))
        elif kind == "scale_range":
            low, high = np.percentile(
                x, [given.get("min_percentile", 0), given.get("max_percentile", 100)]
            )
            scale = scale.standardised(low, high - low + eps)
        elif kind == "clip" and "min" in given and "max" in given:
            scale = replace(scale, clip=(float(given["min"]), float(given["max"])))
        elif kind != "ensure_dtype":
            raise MacsError(f"The package's preprocessing step {kind!r} is not supported.")
    return scale


def _numbers(values: Any) -> Array:
    return np.array(values, float)  # YAML 1.1 reads 1e-3 as text.


def _kind(step: dict[str, Any]) -> str:
    return str(step.get("id") or step.get("name"))
