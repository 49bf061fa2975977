"""Reads what earlier releases stored as today's format. No other module knows an old format or an old name.

Format 1 is that of 07812be and of c352491, whose episodes have fewer columns. A run is read as it lies, and only
training converts it, a whole file at a time. Every mixture of the two formats opens, so that can be stopped anywhere.
"""

import dataclasses
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from comap_jax.errors import UserError

FORMAT_VERSION = 2
#: Names in the configs of 07812be, and today's.
RENAMED = {
    "Coaching": "Labeling",
    "Credit": "Advantages",
    "Guessing": "PredictionSamples",
    "Rounds.reviews": "Rounds.postprocessors",
}
_OF_THE_PAPER = """Labeling.gate_against Labeling.continuation Labeling.act_on_gated_states ExpertAction.reduction
NextState.reduction NextState.probes SelfDistillation.reduction SelfDistillation.sampled"""
#: What to write in place of a setting of c352491's that is gone. Any other that is gone is a constant of its class.
REPLACED = {
    **dict.fromkeys(_OF_THE_PAPER.split(), "Experiment.paper = True takes it as the paper does"),
    "Batching.speculation": "Batching.burst saves more",
    "Env.memory_gb": "a worker may hold half of the host's memory",
    "Imagination.replay": "it is five times Imagination.openings",
    "Labeling.expert_takeover": "it is 0 with Labeling.dagger, and otherwise 0.5",
    "Mesh.cpu_devices": "set the environment variable JAX_NUM_CPU_DEVICES",
    "Mesh.data": "the data axis takes what Mesh.fsdp and Mesh.tensor leave",
    "Model.scan": "layers are scanned on an accelerator, and on a CPU if there are many",
    "Model.vocabulary": "a tokenizer takes the tokens that it needs, up to 4,096",
    "Prompting.after_hint": "it closes any bracket that Prompting.before_hint opens",
    "Prompting.ask_ending": "it is asked unless Prompting.world_system is empty",
    "ProPlay.failures": "it is an eighth of ProPlay.edges",
    "Run.report_seconds": "the report is written every two minutes",
    "Warmup.minimal_pairs": "it is half of Warmup.near_misses",
    "Warmup.share_weights": "one model from scratch always warms up as one set of weights",
}
_OLD_NAME = "|".join(map(re.escape, RENAMED))
#: In format 1, each round had an optimiser and a schedule of its own.
_RESTARTS = "Optimizer.restarts"


def check(version: object, source: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{source} has format {version}, and this release reads formats up to {FORMAT_VERSION}. Upgrade comap_jax."
        )


def document(content: dict[str, Any], source: object) -> dict[str, Any]:
    """Any of the JSON files that have a `format_version`."""
    check(content.get("format_version"), source)
    if content["format_version"] == 1 and "experiment" in content:
        content = content | {"experiment": _identity(content["experiment"])}
    return content | {"format_version": FORMAT_VERSION}


def _identity(stored: dict[str, str]) -> dict[str, str]:
    """A value is a name only where it says what a section or a list of parts holds."""

    def renamed(text: str) -> str:
        return re.sub(rf"\b({_OLD_NAME})\b", lambda old: RENAMED[old[1]], text)

    if "Credit" in stored:
        stored = {
            renamed(name): renamed(value) if name in RENAMED or name.rpartition(".")[2] in RENAMED else value
            for name, value in stored.items()
        }
    return stored | {_RESTARTS: "True"}


def config(text: str) -> str:
    """The config.gin of a run or an export, which names every setting that its release had."""
    if re.search(r"^(comap\.)?Credit\.", text, re.MULTILINE):
        statement = rf"(^|@)(comap\.)?({_OLD_NAME})\b"
        text = re.sub(statement, lambda old: old[1] + RENAMED[old[3]], text, flags=re.MULTILINE)
        text += "\nEvaluation.hold_out_scenes = False"
    return text if f"{_RESTARTS} =" in text else f"{text}\n{_RESTARTS} = True\n"


def exported_files(now: Sequence[str], weights: Sequence[str], other_weights: Sequence[str]) -> list[str]:
    """An export of format 1 kept no list of its files. They are those of one made `now`, with its kind of weights."""
    return [*(name for name in now if name.rpartition("/")[2] not in other_weights), *weights]


def spellings(setting: str | None) -> tuple[str | None, ...]:
    """The values that a stored one may stand for. Format 1 kept a path as it was typed."""
    return (setting, repr(str(pathlib.Path(setting[1:-1]).absolute()))) if setting and setting[0] == "'" else (setting,)


def metrics_line(line: dict[str, Any]) -> dict[str, Any]:
    """Format 1 counted a line's shard or update as its step."""
    return line if "part" in line else line | {"step": _step_of(line["stage"]), "part": line["step"]}


def checkpoint_name(name: str) -> str:
    """Today's name for a checkpoint from within a step."""
    old = re.fullmatch(r"(imitation|round_\d+)_step_(\d+)", name)
    return f"step_{_step_of(old[1]) - 1}_update_{old[2]}" if old else name


def _step_of(split: str) -> int:
    """In format 1, a run always had both steps of the warm-up, and then one step a round."""
    return 1 if split == "imitation" else 2 + int(split.removeprefix("round_"))


def not_default(section: Any, name: str = "") -> Iterator[str]:
    """The settings that differ from their classes' defaults. A run that is older than a setting had its default."""
    for field in dataclasses.fields(section) if dataclasses.is_dataclass(section) else ():
        value, inner = getattr(section, field.name), f"{name}.{field.name}" if name else field.name.capitalize()
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if isinstance(value, Mapping):
            yield from (f"{inner}.{key}" for key in value)
        elif isinstance(value, list | tuple):
            yield from [inner] if tuple(value) != default else []
            yield from (it for part in value for it in not_default(part, f"{inner}.{type(part).__name__}"))
        elif dataclasses.is_dataclass(value) and isinstance(value, type(default)):
            yield from not_default(value, inner)
        elif value != default:
            yield inner


def instead_of(kind: Any, name: str) -> str:
    """What stands in the place of a setting of this class that is gone. Nothing, if it is not one."""
    is_a_constant = hasattr(kind, name) and name not in (field.name for field in dataclasses.fields(kind))
    return REPLACED.get(f"{kind.__name__}.{name}") or (f"it is always {getattr(kind, name)!r}" if is_a_constant else "")
