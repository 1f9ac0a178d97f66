"""The workspace: a folder beside the bundle, in which an unfinished training run keeps what it needs to resume."""

import shutil
from pathlib import Path

from steadygaze.errors import BundleError
from steadygaze.manifest import Record
from steadygaze_training.atomic_write import write_whole
from steadygaze_training.data.dataset import Index
from steadygaze_training.train.recipe import Recipe


class Run(Record, frozen=True):
    """What must be the same for a run to be resumed."""

    recipe: Recipe
    seed: int
    processes: int
    data: str
    """A hash of the files' names, sizes and classes."""
    origin: str = ""


class Started(Record, frozen=True):
    run: Run
    index: Index


class Workspace:
    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f"{out.name}.training")
        self.curves, self.downloads, self.state = (self.path / name for name in ("curves", "downloads", "state"))
        self.pixels = self.state / "pixels"
        self._started = self.state / "run.json"

    def resumes(self, run: Run) -> bool:
        """Whether `run` was already started here. If a different run is unfinished, raise rather than discard it."""
        if not self._started.exists():
            return False
        earlier = self._read().run
        if changed := [name for name in Run.model_fields if getattr(earlier, name) != getattr(run, name)]:
            raise BundleError(
                f"{self.path} holds an unfinished run with other {' and '.join(changed)}; "
                "repeat that command to finish it, or delete the folder"
            )
        return True

    def clear(self) -> None:
        for folder in (self.state, self.curves):
            shutil.rmtree(folder, ignore_errors=True)
        self.state.mkdir(parents=True)

    def start(self, run: Run, index: Index) -> None:
        write_whole(self._started, Started(run=run, index=index).model_dump_json().encode())

    def index(self) -> Index:
        return self._read().index

    def finish(self) -> None:
        """Delete the saved state and the downloads, and keep the TensorBoard curves."""
        self._started.unlink()
        for folder in (self.state, self.downloads):
            shutil.rmtree(folder, ignore_errors=True)

    def _read(self) -> Started:
        return Started.model_validate_json(self._started.read_bytes())
