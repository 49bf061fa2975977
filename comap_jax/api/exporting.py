"""Writes a round as Hugging Face folders, with all else that is needed to act as it does."""

import dataclasses
import hashlib
import json
import pathlib
import shutil
import tempfile
from typing import Any

import jax.numpy as jnp

from comap_jax import migrations
from comap_jax.api.trained import FORMAT_VERSION, MANIFEST, Trained, described
from comap_jax.data.prompts import Prompting
from comap_jax.errors import UserError
from comap_jax.models import export, hub, pretrained, qwen3
from comap_jax.models.roles import POLICY, ROLES, weights_of
from comap_jax.models.tokenizer import end_tokens

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = ("config.json", "model.safetensors")
_CARD = """---
library_name: {library}
pipeline_tag: text-generation
{base}tags: [comap, agent, world-model]
---

# A COMAP {title} for {env}

It is round {round} of a run of comap_jax (COMAP, arXiv 2606.02372), whose settings are in `../config.gin`.

{usage} Messages are stripped of outer white space, and the chat template is applied with `enable_thinking={thinks}`.

`comap_jax.load_agent` and `comap_jax.load_world_model` take the folder above this one, and build the prompts.
"""
_USAGE = {
    POLICY: "The user gives each observation, and the assistant replies with {reply}. The system message, if it is "
    "not empty, is `prompts.policy_system` in `../comap.json`. `head.safetensors` is the refinement head.",
    ROLES[1]: "The user gives each action, and the assistant replies with its outcome. The system message is "
    "`prompts.world_system` in `../comap.json`, followed by the first observation.",
}


def check_destination(folder: pathlib.Path, overwrite: bool) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} holds something other than an export. Choose a new folder.")
        if not overwrite:
            raise UserError(f"{folder} holds an export already. Choose a new folder, or give --overwrite.")


def write(trained: Trained, folder: pathlib.Path, merge: bool) -> None:
    """The folder appears whole or not at all. In an earlier export, only the files that it wrote are replaced."""
    if trained.experiment.model.endpoint:
        raise UserError("This run's model is an endpoint, so it has no weights to export.")
    adapters = bool(trained.backbone.model.lora) and not merge
    for role in ROLES if adapters else ():
        _check_adapter_stops(trained, role)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
        new = pathlib.Path(scratch, "new")
        for role in ROLES:
            (new / role).mkdir(parents=True)
            (_write_adapters if adapters else _write_model)(trained, role, new / role)
            _write_companions(trained, role, new / role, adapters)
        export.write(new / POLICY / "head.safetensors", trained.weights[POLICY]["head"])
        (new / "config.gin").write_text(trained.config, encoding="utf-8")
        files = {path.relative_to(new).as_posix(): _digest(path) for path in sorted(new.rglob("*")) if path.is_file()}
        _write_json(new / MANIFEST, _manifest(trained, adapters) | {"files": files})
        if (folder / MANIFEST).exists():
            _replace(folder, new, [*files])
        else:
            new.rename(folder)


def _replace(folder: pathlib.Path, new: pathlib.Path, names: list[str]) -> None:
    manifest = hub.read_json(folder / MANIFEST)
    if (written := manifest.get("files")) is None:
        own, other = (_ADAPTER_FILES, _MODEL_FILES) if manifest.get("adapters") else (_MODEL_FILES, _ADAPTER_FILES)
        listed = migrations.exported_files(names, [f"{role}/{it}" for role in ROLES for it in own], other)
        written = {name: _digest(folder / name) for name in listed if (folder / name).is_file()}
    there = [path.relative_to(folder).as_posix() for part in (".", *ROLES) for path in (folder / part).glob("*")]
    ours = {name for name in there if name in written and _digest(folder / name) == written[name]}
    # Weights of the other kind would be loaded with the new ones, or in their place.
    in_the_way = {*names, *(f"{role}/{it}" for role in ROLES for it in (*_ADAPTER_FILES, *_MODEL_FILES))}
    if theirs := sorted(in_the_way.intersection(there) - ours):
        raise UserError(f"{folder / theirs[0]} is not as the export wrote it. Move it away, or choose a new folder.")
    for name in (MANIFEST, *ours):  # Without its manifest, a folder that is half replaced cannot be loaded.
        (folder / name).unlink()
    for name in (*names, MANIFEST):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(new / name, folder / name)


def _digest(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_adapter_stops(trained: Trained, role: str) -> None:
    """PEFT takes the end tokens from the base model, and ignores those in an adapter's folder."""
    base, end = trained.experiment.model.of(role).pretrained, trained.tokenizer.end_of_turn
    if base and end not in end_tokens(hub.locate(base)):
        raise UserError(
            f"{base} does not stop at {trained.tokenizer.decode((end,))}, the end token of a turn, so an adapter over "
            "it would write on. Export with --merge."
        )


def _write_adapters(trained: Trained, role: str, folder: pathlib.Path) -> None:
    settings, adapters = trained.experiment.model.of(role), weights_of(role, trained.weights)["lora"]
    assert settings.lora and settings.pretrained
    base = str(hub.locate(settings.pretrained).resolve()) if _is_local(settings.pretrained) else settings.pretrained
    export.write(folder / "adapter_model.safetensors", export.adapter_tensors(adapters))
    _write_json(folder / "adapter_config.json", export.adapter_config(settings.lora, adapters, base))


def _write_model(trained: Trained, role: str, folder: pathlib.Path) -> None:
    """In float32, since much of a merged adapter would round away in less."""
    model, source = trained.backbone.of(role).model, trained.experiment.model.of(role).pretrained
    own = weights_of(role, trained.weights)
    if source and model.lora:
        params = pretrained.load_params(source, model, jnp.float32)
        params["layers"] = qwen3.merged(params["layers"], own["lora"]["layers"], model.lora)
    else:
        params = own["params"]
    if source:
        config = hub.read_json(hub.locate(source) / "config.json")
        config.pop("torch_dtype", None)
    else:  # Its padding rows were never trained, and would otherwise be sampled.
        shape = dataclasses.replace(model.shape, vocabulary=trained.tokenizer.size)
        config = export.model_config(shape, trained.experiment.prompting.sampling_length)
    export.write(folder / "model.safetensors", export.model_tensors(params, config["vocab_size"]))
    # Converters and some servers read the end tokens here, and not in generation_config.json.
    _write_json(folder / "config.json", config | {"dtype": "float32", "eos_token_id": sorted(trained.tokenizer.stops)})


def _write_companions(trained: Trained, role: str, folder: pathlib.Path, adapters: bool) -> None:
    experiment, tokenizer = trained.experiment, trained.tokenizer
    tokenizer.save(folder)
    base = experiment.model.of(role).pretrained
    card = _CARD.format(
        library="peft" if adapters else "transformers",
        base=f"base_model: {base}\n" if base and not _is_local(base) else "",
        title=role.replace("_", " "),
        env=experiment.env.name,
        round=trained.round,
        usage=_USAGE[role].format(reply=_reply(experiment.prompting)),
        thinks=experiment.prompting.think_block and role == POLICY,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _is_local(name: str) -> bool:
    return pathlib.Path(name).expanduser().is_dir()


def _reply(prompting: Prompting) -> str:
    if not prompting.thought_tokens:
        return "an action"
    form = (
        "a think block and then an action"
        if prompting.think_block
        else "a line `Thought: ...` and a line `Action: ...`"
    )
    return f"{form}. Its earlier turns hold {'both' if prompting.keep_thoughts else 'the action alone'}"


def _manifest(trained: Trained, adapters: bool) -> dict[str, Any]:
    experiment = trained.experiment
    return {
        "format_version": FORMAT_VERSION,
        "round": trained.round,
        "adapters": adapters,
        "base_digest": trained.base_digest,
        "agent": {key: value for key, value in experiment.identity().items() if key.startswith("Agent")},
        "prompts": experiment.prompting.phrases(trained.language.instructions),
        "language": described(trained.language),
        "memories": trained.memories,
    }


def _write_json(path: pathlib.Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
