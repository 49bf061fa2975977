"""A round of a run, or an export of one, loaded for use outside training."""

import dataclasses
import functools
import importlib
import pathlib
from collections.abc import Sequence
from typing import Any

from comap_jax import envs, migrations
from comap_jax.api import runtime
from comap_jax.api.acting import without_absent_training_code
from comap_jax.api.runs import Place
from comap_jax.backbones.backbone import Backbone, backbone_of
from comap_jax.backbones.revisions import check_base, check_model
from comap_jax.data.prompts import Prompts
from comap_jax.distributed.mesh import Mesh
from comap_jax.envs.mix.language import MixedLanguage
from comap_jax.envs.protocol import Language
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.experiment.plan import round_name
from comap_jax.experiment.settings import Experiment
from comap_jax.models import export, hub, pretrained
from comap_jax.models.qwen3 import initial_head
from comap_jax.models.roles import POLICY, ROLES, WORLD_MODEL, Weights
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.storage import tokenizer_files
from comap_jax.storage.workdir import Workdir

#: An export's own file, and the version of its layout.
MANIFEST, FORMAT_VERSION = "comap.json", migrations.FORMAT_VERSION
NO_MODEL = "There is no model to evaluate. Give --workdir for a run, or --model for a pretrained one."
_OWN_LANGUAGES = "comap_jax.envs."


@dataclasses.dataclass(frozen=True)
class Trained:
    experiment: Experiment
    #: The experiment, as gin.
    config: str
    #: None for a model that was never trained here.
    round: int | None
    tokenizer: Tokenizer
    language: Language
    backbone: Backbone
    weights: Weights
    memories: dict[str, Any]
    #: Of the local backbone that the adapters were trained over, if they were.
    base_digest: str | None = None

    @functools.cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.experiment.prompting, self.tokenizer, self.language)


def load(
    source: Place, round: int | str | None = None, bindings: Sequence[str] = (), language: Language | None = None
) -> Trained:
    """`round` is a number, "best" or "latest". A run's `language` is its environment's, unless one is given."""
    run = Workdir(source)
    number = choose_round(run, round)
    experiment, config = configuration.load([], bindings, stored_config(run))
    runtime.start()
    return restore(run, number, experiment, config, language)


def restore(
    run: Workdir,
    number: int | None,
    experiment: Experiment,
    config: str,
    language: Language | None,
    to_sample: bool = False,
) -> Trained:
    """`number` is `choose_round`'s. Weights that are only `to_sample` from come in the sampler's precision."""
    if number is None:
        return _from_export(pathlib.Path(run.path), experiment, config, language)
    language = language or _of_the_game(experiment)
    if (tokenizer := tokenizer_files.saved_tokenizer(run.tokenizer)) is None:
        raise UserError(f"{run.tokenizer} is missing. Restore it from a copy.")
    digest = check_base(experiment.model, run.manifest()["revisions"][0].get("local_weights"))
    backbone, name = backbone_of(experiment.model, tokenizer, Mesh().build()), round_name(number)
    shapes = backbone.sampling_shapes if to_sample else backbone.shapes
    weights = run.checkpoints.weights(name, shapes, backbone.sampling_mesh)
    return Trained(experiment, config, number, tokenizer, language, backbone, weights, run.memories(name), digest)


def untrained(experiment: Experiment, config: str, language: Language) -> Trained:
    if (tokenizer := check_model(experiment.model)) is None:
        raise UserError(NO_MODEL)
    backbone = backbone_of(experiment.model, tokenizer, Mesh().build())
    weights = backbone.initial_weights(experiment.run.seed, backbone.sampling_mesh)
    return Trained(experiment, config, None, tokenizer, language, backbone, weights, {})


def _of_the_game(experiment: Experiment) -> Language:
    (env := envs.make(experiment.env.name, **experiment.env.options)).close()
    return env.language


def _is_export(source: Workdir) -> bool:
    return (source.path / MANIFEST).exists()


def choose_round(source: Workdir, wanted: int | str | None) -> int | None:
    """None for an export."""
    if not _is_export(source):
        return source.choose_round(None if wanted is None else str(wanted))
    if wanted is not None:
        raise UserError(f"{source.path} is an export, which holds one round. Leave the round out.")
    return None


def stored_config(source: Workdir) -> str:
    if not (text := source.stored_config()):
        raise UserError(f"{source.config} is missing. Restore it from a copy, or train with the run's --config.")
    return without_absent_training_code(text) if _is_export(source) else text


def _from_export(folder: pathlib.Path, experiment: Experiment, config: str, language: Language | None) -> Trained:
    manifest, settings = hub.read_json(folder / MANIFEST), experiment.model
    migrations.check(manifest.get("format_version"), folder)
    if not manifest["adapters"]:
        world = str(folder / WORLD_MODEL) if settings.are_two else None
        settings = dataclasses.replace(
            settings, pretrained=str(folder / POLICY), lora=None, world_pretrained=world, world_preset=None
        )
    digest = check_base(settings, manifest.get("base_digest"))
    tokenizer, weights = Tokenizer.load(folder / POLICY), {}
    backbone = backbone_of(settings, tokenizer, Mesh().build())
    for role in ROLES:
        model, shapes = backbone.of(role).model, backbone.of(role).shapes
        head = export.read(folder / POLICY / "head.safetensors") if role == POLICY else initial_head(model.shape)
        if settings.lora:
            own = {"lora": export.read_adapters(folder / role / "adapter_model.safetensors", shapes["lora"])}
        else:
            own = {"params": pretrained.load_params(folder / role, model, model.dtype)}
        weights[role] = own | {"head": head}
    if language is None:  # The models would read other openings than they were trained on, without the user's code.
        stored = manifest["language"]
        needs_code = any(it.get("own_opening") for it in (stored, *stored.get("parts", {}).values()))
        language = _of_the_game(experiment) if needs_code else _language(stored)
    number, memories = manifest["round"], manifest["memories"]
    return Trained(experiment, config, number, tokenizer, language, backbone, weights, memories, digest)


def described(language: Language) -> dict[str, Any]:
    """Enough to rebuild one of our languages without its benchmark. Of any other, only the instructions are kept."""
    kind = type(language)
    if not kind.__module__.startswith(_OWN_LANGUAGES):
        settings = {name: getattr(language, name) for name in ("instructions", "lists_every_action", "tools")}
        return {"name": "protocol:Language", "settings": settings, "own_opening": kind.opening is not Language.opening}
    name = f"{kind.__module__.removeprefix(_OWN_LANGUAGES)}:{kind.__name__}"
    if isinstance(language, MixedLanguage):
        return {"name": name, "parts": {key: described(part) for key, part in language.parts.items()}}
    return {"name": name, "settings": vars(language)}


def _language(description: dict[str, Any]) -> Language:
    if "parts" in description:
        return MixedLanguage({key: _language(part) for key, part in description["parts"].items()})
    module, _, name = description["name"].partition(":")
    kind = getattr(importlib.import_module(_OWN_LANGUAGES + module), name)
    if not (isinstance(kind, type) and issubclass(kind, Language)):
        raise UserError(f"{description['name']} is no language. Export the run again.")
    vars(language := object.__new__(kind)).update(description["settings"])
    return language
