"""`info`: what a model, a run or a volume holds, as macs-deploy understands it."""

from typing import Any

from macs_core.defaults import AUTO
from macs_core.errors import MacsError
from macs_core.models.folder import Model, open_model
from macs_core.preprocessing.survey import quick_survey
from macs_core.preprocessing.viewpoint import choose_viewpoint
from macs_core.runs.folder import Run
from macs_core.runs.saved import labelled_ranks
from macs_core.volumes import Volume, pixel_size_nm


def model_facts(model: Model) -> dict[str, Any]:
    for name in model.manifest.files:
        model.file(name)
    fields = model.manifest.model_dump(mode="json", exclude={"files", "job"})
    return {"type": "model", "path": str(model.path), "hash": model.hash, **fields}


def run_facts(run: Run) -> dict[str, Any]:
    facts = {"type": "run", "run": str(run.path), "patches": len(run.queue)}
    counts = {"labelled": len(labelled_ranks(run)), "rejected": len(run.rejected())}
    return facts | counts | run.summary()


def volume_facts(volume: Volume) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "type": "volume",
        "name": volume.name,
        "format": volume.format,
        "shape": volume.shape,
        "dtype": volume.dtype.name,
        "chunks": volume.chunks if max(volume.chunks) > 1 else None,
        "offset": volume.offset,
        "notes": list(volume.notes),
    }
    model = open_model()
    try:
        facts["pixel_size_nm"] = size = pixel_size_nm(volume)
        facts["section_nm"] = volume.spacing_nm[0] if size else None
        resampling = model.manifest.resampling(size)
    except MacsError as error:
        facts["notes"].append(str(error))
        size, resampling = None, 1.0
    if first := quick_survey(volume, resampling):
        whole = choose_viewpoint([volume], model, size, AUTO, first)
        facts["membranes"], facts["resampling"] = whole.membranes, whole.resampling
        facts["tissue_mean"], facts["tissue_std"] = whole.levels.mean, abs(whole.levels.std)
    else:
        facts["notes"].append("A first sample holds no tissue.")
    return facts
