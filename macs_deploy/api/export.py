"""`export`: rebuild a model's graphs."""

import shutil

from macs_deploy.api.models import CALIBRATION_WINDOWS, PARITY_WINDOWS, held_apart, offered
from macs_deploy.api.target import Target
from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.model import GRAPHS, PRECISIONS, SELF_TEST, Model, PathLike, open_model, seal
from macs_deploy.core.phantom import phantom
from macs_deploy.core.staging import job_key, staged
from macs_deploy.core.volumes import VolumeLike
from macs_export.build import build_graphs
from macs_export.ensemble import load_module
from macs_serving.runtimes.engine import open_runner


def export(
    model: PathLike | Model,
    *,
    precision: str = "auto",
    sample: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = "auto",
) -> Model:
    """Trace the weights again. int8 is calibrated, and parity checked, on the tissue of `sample`.

    Without a sample only float32 is rebuilt, and the other graphs stay as they are.
    """
    require_choice("--precision", precision, ("auto", *PRECISIONS))
    require(
        sample is not None or precision in ("auto", "float32"),
        f"{precision} has to be checked on real tissue: give --sample VOLUME.",
    )
    source = open_model(model)
    manifest = source.manifest.model_copy(deep=True)
    module = load_module(source, open_runner)
    wanted = "float32" if sample is None else precision
    precisions = [name for name in offered(manifest) if wanted in ("auto", name)]
    if sample is None:
        target, factor = Target(phantom((2, 256, 256))[0], membranes="dark"), 1.0
    else:
        target = Target(sample, pixel_size=pixel_size, membranes=membranes)
        # The model's own graphs may be the reason for this export, so it is not asked for a scale.
        known = target.pixel_size_nm or manifest.usual_resampling
        factor = manifest.resampling(target.pixel_size_nm) if known else target.usual_view.factor
    greys = target.sample(factor, CALIBRATION_WINDOWS + PARITY_WINDOWS, 256)
    calibration, checks = held_apart(greys, PARITY_WINDOWS)
    with staged(source.path, job_key("export"), replace=True) as stage:
        shutil.copytree(source.path, stage.path, dirs_exist_ok=True)
        graphs = [name for name in GRAPHS if name.startswith(("float32", *precisions))]
        rebuilt = {SELF_TEST, *(f"{name}.onnx" for name in graphs)}
        for name in manifest.files.keys() - rebuilt:  # Sealing must not vouch for a damaged file.
            source.file(name)
        build_graphs(
            stage.path,
            manifest,
            module,
            precisions,
            calibration[:CALIBRATION_WINDOWS],
            checks,
            open_runner,
        )
        require(
            precision in ("auto", *manifest.parity),
            f"{precision} failed the parity check; nothing was changed.",
        )
        seal(stage.path, manifest)
    return open_model(source.path)
