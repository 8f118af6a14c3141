"""A run, and what it keeps in its folder until it ends: a claim, and a receipt for each task."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from h5store.hashing import digest
from h5store.preprocess.documents.reuse import Reuse
from h5store.preprocess.documents.sinks import Output
from h5store.preprocess.documents.source import REVISION, Covered, DocumentSource
from h5store.storage.folder import WORK, Folder

CLAIM = f"{WORK}/claim.json"
M = TypeVar("M", bound=BaseModel)


class Claim(BaseModel):
    """Which job the folder belongs to."""

    identity: dict[str, object]
    inputs: list[str]

    @property
    def key(self) -> str:
        return digest(self.identity)


class Receipt(BaseModel):
    pieces: list[Covered]
    outputs: dict[str, Output]  # by split
    engine: str
    # The type and first line of each kept column that was all nulls in the job's first records.
    new_types: dict[str, tuple[str, int]] = {}

    def covers(self, pieces: Sequence[Covered]) -> bool:
        """Say whether the task read these pieces. Dependencies count where they were hashed."""
        return len(pieces) == len(self.pieces) and all(
            (now.input, now.digest) == (was.input, was.digest)
            and now.dependencies in ("", was.dependencies)
            for now, was in zip(pieces, self.pieces, strict=True)
        )


@dataclass(frozen=True)
class Run:
    """One call of `prepare`: a source, and the folder that its stores go to."""

    source: DocumentSource
    folder: Folder
    overwrite: bool
    progress: bool
    reuse: Reuse | None = None

    @property
    def claim(self) -> Claim:
        return Claim(identity=self.source.recorded_identity, inputs=list(self.source.names))

    def holds_claim(self, or_nobody: bool = False) -> bool:
        claim = read(self.folder, CLAIM, Claim)
        return or_nobody if claim is None else claim == self.claim

    def receipt_name(self, task: int) -> str:
        """It names the store that is reused too: a cut file is copied by all its tasks or none."""
        how = digest(REVISION, self.reuse and self.reuse.name)
        return f"{WORK}/{digest(self.source.identity)}-{how}-{task:06d}.receipt"


def rejected_name(hashed: str) -> str:
    return f"{WORK}/{hashed}.rejected"


def write(folder: Folder, name: str, model: BaseModel) -> None:
    body = model.model_dump(mode="json")
    folder.write(name, json.dumps([digest(body), body]).encode())


def read(folder: Folder, name: str, kind: type[M]) -> M | None:
    """Return None for a missing or damaged file: its work is then done again."""
    try:
        checksum, body = json.loads(folder.read(name) or b"")
        return kind.model_validate(body) if checksum == digest(body) else None
    except (ValueError, TypeError, RecursionError):
        return None
