"""Remembers each model's errors on each labelled patch, in a hidden file of a run."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from macs_core.errors import TransientError
from macs_core.models.graph import Contestant
from macs_core.runs.corrections import Correction
from macs_core.runs.folder import Run
from macs_core.staging import job_key, write_whole
from macs_serving.quality.errors import Errors, errors_of
from macs_serving.segmentation.agglomeration import fitted_weights


class Ledger:
    def __init__(self, run: Run) -> None:
        self._path, self._rows = run.file(".errors.json"), dict[str, list[list[float]]]()
        with suppress(OSError, ValueError):
            self._rows = json.loads(self._path.read_bytes())

    def noted(self, model: Contestant, patches: Sequence[Correction]) -> Errors:
        errors = errors_of(model, patches)
        rows = np.stack([errors.against_labels, errors.against_proposals], axis=1).tolist()
        if model.manifest.files:  # A network that is not a model yet has no identity.
            self._rows |= {_key(model, p): row for p, row in zip(patches, rows, strict=True)}
        return errors

    def recalled(self, model: Contestant, patches: Sequence[Correction]) -> Errors:
        """Without segments to show."""
        if new := [patch for patch in patches if _key(model, patch) not in self._rows]:
            self.noted(model, new)
        rows = np.array([self._rows[_key(model, patch)] for patch in patches])
        return Errors(rows[:, 0], rows[:, 1], [])

    def save(self) -> None:
        with suppress(TransientError):  # Someone else's run may be open for reading only.
            write_whole(self._path, json.dumps(self._rows).encode())


def _key(model: Contestant, patch: Correction) -> str:
    arrays = (a for a in (patch.grey, patch.label, patch.began_as) if a is not None)
    digest = hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()
    return job_key(model.manifest.files, fitted_weights("2d"), digest)
