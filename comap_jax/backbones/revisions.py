"""Checks an experiment's pretrained models, and says which weights they are."""

import hashlib

from comap_jax.backbones.settings import Model
from comap_jax.errors import UserError
from comap_jax.models import hub
from comap_jax.models.config import preset
from comap_jax.models.tokenizer import Tokenizer


def _each(settings: Model) -> list[Model]:
    return list(map(settings.of, settings.roles))


def check_model(settings: Model) -> Tokenizer | None:
    """Refuses an unsupported model before its weights are fetched. Returns its tokenizer, if it has one."""
    tokenizers = []
    for own in _each(settings):
        if own.pretrained is None:
            preset(own.preset)
            continue
        folder = hub.locate(own.pretrained)
        if not own.endpoint:
            hub.read_architecture(folder)
        tokenizers.append(Tokenizer.load(folder))
    if tokenizers[1:] and tokenizers[0].wrapped.get_vocab() != tokenizers[1].wrapped.get_vocab():
        raise UserError(f"{settings.world_pretrained} has other tokens than {settings.pretrained}. Use one family.")
    return next(iter(tokenizers), None)


def weights_revision(settings: Model) -> str | None:
    return " ".join(_revision(own.pretrained) for own in _each(settings) if own.pretrained) or None


def _revision(pretrained: str) -> str:
    """A hub model's commit. For a folder, a digest of its config and its weight files' names and sizes."""
    folder = hub.locate(pretrained)
    if folder.parent.name == "snapshots":
        return folder.name
    sizes = sorted((path.name, path.stat().st_size) for path in folder.glob("*.safetensors"))
    return hashlib.sha256((folder / "config.json").read_bytes() + repr(sizes).encode()).hexdigest()[:16]


def local_digest(settings: Model) -> str | None:
    """Of the pretrained weights that are in local folders, if any are."""
    digests = (hub.weights_digest(own.pretrained) for own in _each(settings) if own.pretrained)
    return " ".join(filter(None, digests)) or None


def hub_digest(settings: Model) -> str | None:
    """Of the hub's weights, once fetched. Its cache names a file by its contents, which a new README leaves alone."""
    names = (own.pretrained for own in _each(settings) if own.pretrained and not settings.endpoint)
    files = (path for name in names for path in sorted(hub.locate(name).glob("*.safetensors")))
    return " ".join(path.resolve().name[:16] for path in files if path.resolve().parent.name == "blobs") or None


def check_base(settings: Model, recorded: str | None) -> str | None:
    """Refuses a local backbone whose digest is not the one `recorded`, and returns that."""
    if recorded and settings.lora and local_digest(settings) not in (None, recorded):
        names = " or ".join(str(own.pretrained) for own in _each(settings))
        raise UserError(f"The weights in {names} are not those that these adapters were trained over.")
    return recorded
