"""Open a bundle, and check each file against its hash."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from steadygaze.bundles.built_in import built_in_folder
from steadygaze.bundles.migration import migrated
from steadygaze.defaults import BUILT_IN
from steadygaze.errors import BundleError, first_fault
from steadygaze.manifest import (
    CALIBRATION_FILE,
    FINGERPRINT_BYTES,
    FORMAT_VERSION,
    MAIN,
    MANIFEST_FILE,
    TRAINED_ON_FILE,
    Calibration,
    Manifest,
)


@dataclass(frozen=True)
class Bundle:
    name: str
    """The folder's name, which callers pass as `model`."""
    version: str
    path: Path
    manifest: Manifest
    calibration: Calibration

    @classmethod
    def open(cls, source: str | Path) -> Self:
        """Open a folder, or the built-in bundle that the string `source` names, if no folder here has that name."""
        if source not in BUILT_IN or Path(source, MANIFEST_FILE).exists():
            return cls._in_folder(Path(source), source)
        folder = built_in_folder(str(source))
        try:
            return cls._in_folder(folder, source)
        except BundleError:
            # A power cut or a cache cleaner can damage the cached copy.
            return cls._in_folder(built_in_folder(str(source), afresh=True), source)

    @classmethod
    def _in_folder(cls, named: Path, source: str | Path) -> Self:
        path = named.resolve()
        if path.is_dir() and not os.access(path, os.X_OK):
            raise BundleError(f"{source} cannot be read: Permission denied")
        if not (path / MANIFEST_FILE).is_file():
            raise BundleError(
                f"{source} is not a bundle: give a folder with a {MANIFEST_FILE}, or {' or '.join(BUILT_IN)}"
            )
        try:
            text = (path / MANIFEST_FILE).read_bytes()
            manifest = _parse(text, source)
            for name in manifest.files:
                _read(path, name, manifest)
            calibration = Calibration.model_validate_json(_read(path, CALIBRATION_FILE, manifest))
        except ValidationError as error:
            if all(fault["type"] == "extra_forbidden" for fault in error.errors()):
                raise BundleError(
                    f"the bundle {path} is from a later release ({first_fault(error)}); upgrade steadygaze"
                ) from error
            raise _damaged(path, first_fault(error)) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(path, f"{MANIFEST_FILE} is not a manifest") from error
        # A symlink keeps its own name, so that pointing it at a new bundle replaces a model without renaming it.
        name = named.name if named.is_symlink() else path.name
        return cls(name, hashlib.sha256(text).hexdigest()[:8], path, manifest, calibration)

    def read(self, name: str) -> bytes:
        """A file's content, checked again, because the folder may have been replaced since it was opened."""
        return _read(self.path, name, self.manifest)

    def trained_on(self) -> set[str]:
        """The fingerprints of the networks' training images, if the bundle records them."""
        recorded = self.read(TRAINED_ON_FILE) if TRAINED_ON_FILE in self.manifest.files else b""
        return set(recorded.hex(" ", FINGERPRINT_BYTES).split())


def _parse(text: bytes, source: str | Path) -> Manifest:
    stored = json.loads(text)
    if stored["format_version"] > FORMAT_VERSION:
        raise BundleError(
            f"the bundle {source} has format {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade steadygaze"
        )
    manifest = Manifest.model_validate(migrated(stored))
    if any(graphs.keys() != {MAIN} for graphs in manifest.graphs.values()):
        raise BundleError(
            f"the bundle {source} has several graphs a device, and this release runs one; upgrade steadygaze"
        )
    return manifest


def _read(path: Path, name: str, manifest: Manifest) -> bytes:
    try:
        content = (path / name).read_bytes()
    except OSError as error:
        raise _damaged(path, f"{name} cannot be read ({error.strerror})") from error
    if hashlib.sha256(content).hexdigest() != manifest.files.get(name):
        raise _damaged(path, f"{name} does not match its SHA-256")
    return content


def _damaged(path: Path, cause: str) -> BundleError:
    return BundleError(f"the bundle {path} is damaged: {cause}; copy or export it again")
