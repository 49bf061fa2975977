"""`comap data`: looks into a run's episodes, and converts conversations."""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from comap_jax import envs
from comap_jax.api import runs
from comap_jax.cli.showing import decision, say
from comap_jax.data import conversations
from comap_jax.data.actions import split_reply
from comap_jax.data.episode import Episode, Step
from comap_jax.envs.endings import Ending
from comap_jax.errors import UserError
from comap_jax.evaluation.tables import markdown
from comap_jax.experiment import configuration
from comap_jax.files import locate, write_atomically
from comap_jax.rollout.demonstrations import read_demonstrations
from comap_jax.rollout.moves import Demonstration
from comap_jax.rollout.tasks import HELD_OUT
from comap_jax.world_models.agreement import exact_match


def _is_mispredicted(step: Step) -> bool:
    pairs = ((step.action_prediction, step.outcome), (step.prediction, step.draft_outcome))
    return any(guess and real and not exact_match(guess.text, real.text) for guess, real in pairs)


_FILTERS: dict[str, Callable[[Episode], bool]] = {
    "failed": lambda episode: not episode.success,
    "revised": lambda episode: any(step.revised for step in episode.steps),
    "mispredicted": lambda episode: any(map(_is_mispredicted, episode.steps)),
}


def stats(arguments: argparse.Namespace) -> None:
    path, counted = locate(arguments.source), {}
    if path.is_dir():
        for split in (store := runs.store_of(path)).splits():
            counted[split] = [(len(it.steps), it.success) for it in store.episodes(split)]
    else:
        counted["file"] = [(len(it.turns), it.success) for it in conversations.read(arguments.source)]
    rows = []
    for split, episodes in counted.items():
        steps, won = zip(*episodes, strict=True)
        rows.append([split, str(len(steps)), str(sum(steps)), str(max(steps)), f"{100 * statistics.fmean(won):.1f}"])
    print(markdown(["Split", "Episodes", "Steps", "Longest", "Success, %"], rows), end="")


def show(arguments: argparse.Namespace) -> None:
    tests = [test for name, test in _FILTERS.items() if getattr(arguments, name)]
    matching = (it for it in runs.episodes(arguments.source, arguments.split) if all(test(it) for test in tests))
    found, episode = max(enumerate(itertools.islice(matching, arguments.index + 1), 1), default=(0, None))
    if episode is None or found <= arguments.index:
        raise UserError(f"There is no episode {arguments.index}, since {found} match. They are counted from 0.")
    say(f"{episode.task}\n{episode.opening.text}")
    for step in episode.steps:
        say(decision(step, step.observation.text))
    say("\nSolved." if episode.success else "\nNot solved.")


def export(arguments: argparse.Namespace) -> None:
    """By default, the real episodes that the run trained on, since the file may well be trained on again."""
    named = [arguments.split] if arguments.split else []
    if not (splits := named or [it for it in runs.store_of(arguments.source).splits() if not HELD_OUT.match(it)]):
        raise UserError(f"{arguments.source} has no training episodes. Name other ones with --split.")
    episodes = ((it, split) for split in splits for it in runs.episodes(arguments.source, split))
    _write((_exported(it) | {"split": split} for it, split in episodes if named or not it.imagined), arguments.output)


def _exported(episode: Episode) -> dict[str, Any]:
    """An action is not to be learnt where the expert would have played another."""
    turns = [
        (
            _thought(step),
            step.action.text,
            step.observation.text if step.observation else None,
            not _is_a_slip(step, episode),
        )
        for step in episode.steps
    ]
    endings = [Ending.read(step.ending.text)._replace(reward=step.reward) for step in episode.steps if step.ending]
    details = {"verbatim": True, "task": episode.task} | _outcomes(endings, len(turns))
    return _record(episode.opening.text, turns, episode.success) | details


def _outcomes(endings: Sequence[Ending], turns: int) -> dict[str, Any]:
    known = endings and len(endings) == turns
    return {"rewards": [it.reward for it in endings], "done": endings[-1].done} if known else {}


def _thought(step: Step) -> str:
    """The one that led to the action played."""
    thought, drafted, _ = split_reply(step.draft.text)
    return thought if thought and drafted == step.action.text else step.expert_thought


def _is_a_slip(step: Step, episode: Episode) -> bool:
    return step.expert.text != step.action.text and any(own.expert for own in episode.steps)


def import_(arguments: argparse.Namespace) -> None:
    language = envs.Language()
    if arguments.config or arguments.set:
        settings = configuration.load(arguments.config, arguments.set)[0].env
        (env := envs.make(settings.name, **settings.options)).close()
        language = env.language
    _write(map(_converted, read_demonstrations(arguments.source, language)), arguments.output)


def _converted(shown: Demonstration) -> dict[str, Any]:
    def spelt(action: str) -> str:
        return action if shown.prepared or split_reply(action).action == action else f"Action: {action}"

    turns = [
        (thought, spelt(action), reply, taught is not None)
        for (taught, action, reply, _), thought in zip(shown.turns, shown.thoughts, strict=True)
    ]
    details = {"verbatim": shown.prepared, "system": shown.briefing, "task": shown.origin[0], "split": shown.origin[1]}
    outcomes = _outcomes([ending for *_, ending in shown.turns if ending], len(turns))
    return _record(shown.opening, turns, shown.success) | {key: it for key, it in details.items() if it} | outcomes


ACTIONS = {"stats": stats, "show": show, "export": export, "import": import_}


def _record(opening: str, turns: Iterable[tuple[str, str, str | None, bool]], success: bool) -> dict[str, Any]:
    """Each turn is a thought, an action, its reply, and whether to learn it. In a failure, none is learnt anyway."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": opening}]
    for thought, action, reply, learnt in turns:
        said = {"role": "assistant", "content": action} | ({"reasoning_content": thought} if thought else {})
        messages.append(said | ({} if learnt or not success else {"weight": 0}))
        messages += [] if reply is None else [{"role": "user", "content": reply}]
    return {"messages": messages, "success": success}


def _write(records: Iterable[dict[str, Any]], output: str | None) -> None:
    if output and locate(output).exists():
        raise UserError(f"{output} exists already. Give --output a new file.")
    text = "".join(json.dumps(record) + "\n" for record in records)
    if output:
        write_atomically(locate(output), text)
    else:
        print(text, end="")
