"""Reads what runs have left, for tables and for the report."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from comap_jax.data.episode import Episode
from comap_jax.envs.protocol import Language
from comap_jax.errors import UserError
from comap_jax.evaluation.comparison import Outcomes, Result, seconds_until, splits_until
from comap_jax.evaluation.metrics import agent_metrics, world_model_metrics
from comap_jax.evaluation.report.page import Exhibit, render
from comap_jax.experiment.plan import round_name
from comap_jax.files import write_atomically
from comap_jax.storage.metrics_log import MetricsLog
from comap_jax.storage.saved_evaluation import SavedEvaluation
from comap_jax.storage.workdir import Workdir

#: Test episodes on a page, shared out among its variants.
EPISODES = 24
_FEWEST_EPISODES = 4
_MATCHED = ("Rounds.tasks", "Rounds.epochs", "Rounds.replay")


def result_of(workdir: Workdir, choice: str = "latest") -> Result:
    """`choice` is "latest", the "best" round on the development split, or a round's number."""
    if saved := _saved_in(workdir):
        return _result_of_saved(saved)
    manifest, rounds, store = workdir.manifest(), workdir.rounds(), workdir.trajectories
    if not rounds:
        raise UserError(f"{workdir.path} has not finished its warm-up. Resume it with `comap train`.")
    if "success_rate" not in rounds[0]:
        raise UserError(
            f"{workdir.path} learnt from logs, and has no agent to report on. Its summary.json has its scores."
        )
    known = {"latest": len(rounds) - 1} | {str(number): number for number in range(len(rounds))}
    if choice not in (*known, "best"):
        raise UserError(f"{workdir.path} has no round {choice}. Give best, latest, or 0 to {len(rounds) - 1}.")
    number = workdir.choose_round(choice) if choice == "best" else known[choice]
    metrics_log, last = MetricsLog(workdir.path, writes=False), round_name(number)
    drafted = f"drafted_{last}"
    tokens, queries = metrics_log.spent(splits_until(number))

    def launched(key: str) -> str:
        return ", ".join(dict.fromkeys(launch[key] for launch in manifest["revisions"] if key in launch))

    return Result(
        seed=int(manifest["experiment"]["Run.seed"]),
        round=number,
        rounds=rounds,
        outcomes=_outcomes(store.episodes(f"test_{last}")),
        warm_up=_outcomes(store.episodes(f"test_{round_name(0)}")),
        without_reflection=_outcomes(store.episodes(drafted)) if drafted in store.splits() else None,
        training_tokens=tokens,
        expert_queries=queries,
        seconds=round(seconds_until(number, metrics_log.records())),
        commit=launched("commit"),
        hardware=launched("hardware"),
        command=workdir.command.read_text().strip() if workdir.command.exists() else "",
    )


def _saved_in(folder: Workdir) -> SavedEvaluation | None:
    return saved if not folder.started and (saved := SavedEvaluation(folder.path)).exists else None


def _result_of_saved(saved: SavedEvaluation) -> Result:
    """As a run of one round, which cost nothing to train."""
    episodes, record = saved.episodes(), saved.record()
    scores = record.get("scores") or agent_metrics(episodes, Language(), typed=False) | {
        "split": "a saved evaluation",
        "world_model": world_model_metrics(episodes, Language()),
    }
    outcomes, rounds = _outcomes(episodes), [scores | {"round": scores.get("round") or 0}]
    return Result(record.get("seed", 0), 0, rounds, outcomes, outcomes, None, 0, 0, 0, commit="", hardware="")


def check_alike(variants: Mapping[str, Sequence[Workdir]]) -> None:
    """Runs share a row only if they are seeds of one experiment."""
    for name, (first, *others) in variants.items():
        if not others:
            continue
        if saved := next(filter(None, map(_saved_in, (first, *others))), None):
            raise UserError(f"{saved.folder} is a saved evaluation, which needs a row of its own. Write NAME=FOLDER.")
        ours = first.identity()
        # An imitating baseline's sizes are matched to the full run of each seed.
        free = {"Run.seed", *(_MATCHED if ours.get("Rounds.imitate") == "True" else ())}
        for other, theirs in ((run, run.identity()) for run in others):
            shared = (ours.keys() & theirs.keys()) | {key for key in (*ours, *theirs) if key.startswith("Env.options")}
            if differing := sorted(key for key in shared - free if ours.get(key) != theirs.get(key)):
                raise UserError(
                    f"{first.path} and {other.path} would share the row {name!r}, but differ in {differing[0]}. "
                    "Give them different names, as in NAME=WORKDIR."
                )


def _outcomes(episodes: Iterable[Episode]) -> Outcomes:
    tasks, solved = zip(*((episode.task, str(int(episode.success))) for episode in episodes), strict=True)
    return Outcomes(hashlib.sha256(repr(tasks).encode()).hexdigest()[:16], "".join(solved))


def write_report(
    variants: Mapping[str, Sequence[Workdir]], path: epath.Path, choice: str = "latest", episodes: int = EPISODES
) -> None:
    """Episodes are shown of each variant's first run."""
    check_alike(variants)
    each = min(episodes, max(episodes // len(variants), _FEWEST_EPISODES))
    exhibits = {
        name: [_exhibit(run, choice, 0 if index else each) for index, run in enumerate(runs)]
        for name, runs in variants.items()
    }
    write_atomically(path, render(exhibits))


def _exhibit(workdir: Workdir, choice: str, count: int) -> Exhibit:
    result, store = result_of(workdir, choice), workdir.trajectories
    name, shown = round_name(result.round), {}
    if saved := _saved_in(workdir):
        return Exhibit(result, [], {"Episodes: solved and failed in turn": _mixed(saved.episodes(), count)})
    if count:
        tested = list(store.episodes(f"test_{name}"))
        shown[f"Test episodes of round {result.round}: solved and failed in turn"] = _mixed(tested, count)
        trained_on = store.episodes(name) if name in store.splits() else ()
        one_of_each_group = (next(own) for _, own in itertools.groupby(trained_on, lambda episode: episode.group))
        shown[f"Training episodes of round {result.round}"] = list(itertools.islice(one_of_each_group, count // 4))
    return Exhibit(result, MetricsLog(workdir.path, writes=False).records(), shown, workdir.memories(name).get("agent"))


def _mixed(episodes: Sequence[Episode], count: int) -> list[Episode]:
    """A fair sample could hold no failure, and failures are what one reads episodes for."""
    failed, solved = ([episode for episode in episodes if episode.success == won] for won in (False, True))
    return list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(solved, failed))))[:count]
