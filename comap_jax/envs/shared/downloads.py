"""Gets ALFWorld's games from their official source, without the benchmark's package."""

import hashlib
import http.client
import os
import shutil
import tempfile
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from comap_jax.envs.alfworld.folder import DEFAULT, GAMES, RELEASE
from comap_jax.errors import UserError

# What alfworld-download 0.4.2 fetches for the text games. ALFWorld publishes no digest: this is the one that
# several unrelated public projects record for the file.
_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
_SHA256 = "eea90499df27b9cb3147d1d1927264146d38194b575e25f70a82875545742dcb"
#: How many games each split has, at least.
_COUNTS = {"train": 3553, "valid_seen": 140, "valid_unseen": 134}


def fetch(name: str, folder: str | None = None, source: str | None = None) -> Path:
    """The folder with benchmark `name`'s data, which appears whole or not at all, and is downloaded only once.

    `source` is the URL or path of a zip to use in place of the official one. It need not have the official digest.
    """
    if name != "alfworld":
        raise UserError(f"There is no data called {name!r}. Choose from: alfworld.")
    home = Path(folder or os.environ.get("ALFWORLD_DATA") or DEFAULT).expanduser().absolute()
    # Environments accept the archive's own folder as well as its parent.
    root = home if home.name == RELEASE else home / RELEASE
    try:
        if not (root.is_dir() and any(root.iterdir())):
            _install(root, source or _URL)
        if missing := _missing(root):
            raise UserError(f"{root} is incomplete: it has {missing}. Remove it, or choose another folder.")
    except OSError as error:
        raise UserError(f"Cannot write to {home}: {error.strerror}. Choose another folder.") from error
    return home


def _install(root: Path, origin: str) -> None:
    root.parent.mkdir(parents=True, exist_ok=True)
    # Beside the destination, so that the last step is a rename.
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=root.parent) as scratch:
        zipped, unpacked = Path(scratch, "download.zip"), Path(scratch, RELEASE)
        _download(origin, zipped)
        if origin == _URL and (digest := _sha256(zipped)) != _SHA256:
            raise UserError(
                f"{origin} has SHA-256 {digest}, not {_SHA256}. "
                "Try again. To trust the file anyway, download it and give its path as --source."
            )
        _unpack(zipped, unpacked, origin)
        if missing := _missing(unpacked):
            raise UserError(f"{origin} is incomplete: it has {missing}. Give a copy of {_URL}.")
        try:
            unpacked.rename(root)
        except OSError:
            if not root.is_dir():  # Otherwise another process got there first.
                raise


def _download(origin: str, file: Path) -> None:
    try:
        if urllib.parse.urlsplit(origin).scheme:
            with urllib.request.urlopen(origin, timeout=60) as response, file.open("wb") as output:
                shutil.copyfileobj(response, output)
        else:
            shutil.copyfile(Path(origin).expanduser(), file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"Cannot get {origin}: {error}. Try again, or give the URL or path of a copy as --source."
        ) from error


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _unpack(zipped: Path, root: Path, origin: str) -> None:
    """Unpacks the members under `root`'s name. zipfile checks each one's CRC, and never makes a link."""
    try:
        with zipfile.ZipFile(zipped) as members:
            for member in members.namelist():
                path = PurePosixPath(member)
                if path.is_absolute() or ".." in path.parts:
                    raise UserError(f"{origin} holds {member!r}, which points outside its folder. Use another source.")
                if path.parts[:1] == (root.name,):
                    members.extract(member, root.parent)
    # RuntimeError is for a zip that is encrypted, or compressed in an unknown way.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{origin} is cut short, damaged or no zip ({error}). Check it, and try again.") from error


def _missing(root: Path) -> str:
    found = {split: len(list((root / split).glob(GAMES))) for split in _COUNTS}
    short = (split for split in _COUNTS if found[split] < _COUNTS[split])
    return ", ".join(f"{found[split]} of {_COUNTS[split]} {split}/{GAMES}" for split in short)
