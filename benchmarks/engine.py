"""Compares our PDDL engine with the official one on real ALFWorld games, and measures the expert.

    python -m benchmarks.engine            # needs ALFWORLD_DATA, ALFWORLD_LEGACY_DATA and the alfworld extra
    python -m benchmarks.engine --expert   # needs ALFWORLD_DATA

Each walk wanders, with invalid commands among valid ones, and then lets the expert win.
"""

import argparse
import collections
import dataclasses
import hashlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comap_jax import envs
from comap_jax.envs import Environment, Observation

WORDINGS = {"move": "ALFWORLD_DATA", "put": "ALFWORLD_LEGACY_DATA"}
SPLITS = ("train", "valid_seen", "valid_unseen")
RESULT = Path(__file__).parent / "results" / "engine.json"
STEP_LIMIT = 50


@dataclasses.dataclass
class Walk:
    """An episode on the official engine. `seconds` is its time there, unless it came from the cache."""

    wording: str
    task: str
    commands: list[str]
    seen: list[Observation]
    seconds: float | None = None


def task_type(task: str) -> str:
    return task.split("/")[1].partition("-")[0]


def choose_tasks(env: Environment, per_type: int, seed: str) -> list[str]:
    """`per_type` tasks of each type from all the splits, with the types taking turns."""
    by_type = collections.defaultdict(list)
    for split in SPLITS:
        for task in env.tasks(split):
            by_type[task_type(task)].append(task)
    samples = [random.Random(seed).sample(tasks, len(tasks))[:per_type] for tasks in by_type.values()]
    return [task for turn in zip(*samples, strict=True) for task in turn]


def wander(rng: random.Random, seen: Sequence[Observation]) -> str:
    """A random command. Verbs are equally likely, or nearly every step would be `go to`."""
    if rng.random() < 0.2:
        once_valid = rng.choice(rng.choice(seen).admissible)
        last = " ".join(once_valid.split()[-2:])
        return rng.choice([once_valid, f" {once_valid}\n", once_valid.upper(), f"open {last}", "", "dance"])
    by_verb = collections.defaultdict(list)
    for command in seen[-1].admissible:
        by_verb[command.split()[0]].append(command)
    weights = [0.3 if verb in ("help", "inventory") else 1 for verb in by_verb]
    return rng.choice(rng.choices(list(by_verb.values()), weights)[0])


def record(env: Environment, wording: str, task: str, wandering: int = 14) -> Walk:
    """Only the time in `reset` and `step` is counted."""
    rng = random.Random(wording + task)
    began = time.process_time()
    walk = Walk(wording, task, [], [env.reset(task)])
    seconds = time.process_time() - began
    while not walk.seen[-1].success and len(walk.commands) < wandering + 3 * STEP_LIMIT:
        # Some slips come late, when there is an object in hand or a lamp to look at.
        slips = len(walk.commands) < wandering or rng.random() < 0.1
        walk.commands.append(wander(rng, walk.seen) if slips else env.expert())
        began = time.process_time()
        walk.seen.append(env.step(walk.commands[-1]))
        seconds += time.process_time() - began
    walk.seconds = seconds
    return walk


def recall_or_record(env: Environment, wording: str, task: str, cache: Path | None) -> Walk:
    if cache is None:
        return record(env, wording, task)
    file = cache / f"{wording}-{hashlib.sha256(task.encode()).hexdigest()[:16]}.json"
    if file.exists():
        commands, seen = json.loads(file.read_text())
        return Walk(wording, task, commands, [Observation(t, tuple(a), *rest) for t, a, *rest in seen])
    walk = record(env, wording, task)
    cache.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps([walk.commands, [dataclasses.astuple(seen) for seen in walk.seen]]))
    partial.replace(file)
    return walk


def replay(walks: Sequence[Walk]) -> list[tuple[str | None, float, float]]:
    """For each walk on our engine: its first mismatch, and the seconds in `reset` and in all the steps."""
    native = {wording: envs.make("alfworld", data_dir=os.environ[name]) for wording, name in WORDINGS.items()}
    results = []
    for walk in walks:
        env = native[walk.wording]
        began = time.process_time()
        seen = [env.reset(walk.task)]
        started = time.process_time()
        seen += map(env.step, walk.commands)
        ended = time.process_time()
        mismatches = (
            f"{walk.wording} {walk.task} after {walk.commands[:step]}:\n  ours: {ours}\n  official: {theirs}"
            for step, (ours, theirs) in enumerate(zip(seen, walk.seen, strict=True))
            if ours != theirs
        )
        results.append((next(mismatches, None), started - began, ended - started))
    return results


def compare(per_type: int, cache: Path | None) -> dict[str, Any]:
    walks = []
    for wording, variable in WORDINGS.items():
        official = envs.make("alfworld", data_dir=os.environ[variable], engine="official")
        for index, task in enumerate(choose_tasks(official, per_type, wording)):
            # One game of each type is always played, so that both engines are timed in this run.
            walks.append(recall_or_record(official, wording, task, cache if index >= 6 else None))
            print(f"\r{len(walks)} of {12 * per_type} games", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    # A new process has cold caches, and the timed walks go first so that they pay for filling them.
    walks.sort(key=lambda walk: walk.seconds is None)
    with multiprocessing.get_context("spawn").Pool(1) as process:
        mismatches, resets, steps = zip(*process.apply(replay, (walks,)), strict=True)
    for mismatch in filter(None, mismatches):
        print(mismatch, file=sys.stderr)
    official_seconds = [walk.seconds for walk in walks if walk.seconds is not None]
    timed = len(official_seconds)
    native_seconds = sum(resets[:timed]) + sum(steps[:timed])
    total_steps = sum(len(walk.commands) for walk in walks)
    return {
        "games": len(walks),
        "games_by_wording": collections.Counter(walk.wording for walk in walks),
        "games_by_type": collections.Counter(task_type(walk.task) for walk in walks),
        "steps": total_steps,
        "invalid_steps": sum(seen.text == "Nothing happens." for walk in walks for seen in walk.seen),
        "wins": sum(walk.seen[-1].success for walk in walks),
        "mismatches": sum(mismatch is not None for mismatch in mismatches),
        "timed_games": timed,
        "official_ms_per_episode": round(1e3 * statistics.mean(official_seconds)),
        "native_ms_per_episode": round(1e3 * native_seconds / timed, 2),
        "speedup": round(sum(official_seconds) / native_seconds),
        "native_ms_per_first_reset": round(1e3 * statistics.mean(resets), 2),
        "native_ms_per_step": round(1e3 * sum(steps) / total_steps, 3),
    }


def score_expert(env: Environment, split: str) -> str:
    tasks, wins = env.tasks(split), []
    for task in tasks:
        env.reset(task)
        steps = next((n for n in range(1, STEP_LIMIT + 1) if env.step(env.expert()).success), None)
        wins += [steps] if steps else []
    return f"{split}: {len(wins)} of {len(tasks)} won, in {statistics.mean(wins):.1f} steps on average"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--per-type", type=int, default=17, help="games of each task type in each wording")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the official engine's transcripts")
    parser.add_argument("--output", type=Path, default=RESULT)
    parser.add_argument("--expert", action="store_true", help="score the experts instead")
    arguments = parser.parse_args()
    if arguments.expert:
        for name, splits in (("household", ("train", "test")), ("alfworld", SPLITS)):
            for split in splits:
                print(name, score_expert(envs.make(name), split))
        return
    if missing := [name for name in WORDINGS.values() if not os.environ.get(name)]:
        parser.error(f"set {' and '.join(missing)}: see docs/benchmarks.md")
    result = compare(arguments.per_type, arguments.cache)
    print(report := json.dumps(result, indent=2))
    arguments.output.write_text(report + "\n")
    if result["mismatches"]:
        sys.exit("The engines differ.")


if __name__ == "__main__":
    main()
