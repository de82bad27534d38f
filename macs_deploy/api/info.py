"""`info`: what a volume, model or run holds, as macs-deploy understands it."""

import os
from pathlib import Path
from typing import Any

from macs_deploy.core.errors import MacsError
from macs_deploy.core.model import MANIFEST, SHIPPED, open_model
from macs_deploy.core.survey import quick_survey
from macs_deploy.core.viewpoint import choose_viewpoint
from macs_deploy.core.volumes import VolumeLike, open_volume, pixel_size_nm
from macs_serving.corrections.saved import labelled_ranks
from macs_serving.run import RECORD, open_run
from macs_serving.runtimes.engine import open_probe


def info(path: VolumeLike) -> dict[str, Any]:
    if isinstance(path, str | os.PathLike):
        folder = Path(path)
        if (folder / MANIFEST).is_file() or (
            not folder.exists() and (SHIPPED / folder / MANIFEST).is_file()
        ):
            model = open_model(path)
            for name in model.manifest.files:
                model.file(name)
            fields = model.manifest.model_dump(mode="json", exclude={"files", "job"})
            return {"type": "model", "path": str(model.path), "hash": model.hash, **fields}
        if (folder / RECORD).is_file():
            run = open_run(path)
            counts = {"labelled": len(labelled_ranks(run)), "rejected": len(run.rejected())}
            return {
                "type": "run",
                "run": str(run.path),
                "patches": len(run.queue),
                **counts,
            } | run.summary()

    volume = open_volume(path)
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
    try:
        facts["pixel_size_nm"] = size = pixel_size_nm(volume)
        facts["section_nm"] = volume.spacing_nm[0] if size else None
        factor = (model := open_model()).manifest.resampling(size)
    except MacsError as error:
        facts["notes"].append(str(error))
        model, size, factor = open_model(), None, 1.0
    if first := quick_survey(volume, factor):
        whole = choose_viewpoint([volume], model, size, "auto", open_probe, first)
        facts["membranes"], facts["resampling"] = whole.membranes, whole.factor
        facts["tissue_mean"], facts["tissue_std"] = whole.levels.mean, abs(whole.levels.std)
    else:
        facts["notes"].append("A first sample holds no tissue.")
    return facts
