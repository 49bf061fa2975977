"""What a guard does for a fallible agent on `helpdesk`. The agent is a script behind a chat server on loopback.

python -m benchmarks.guard --write-logs FILE [--tasks N]    its conversations on training and validation tickets
python -m benchmarks.guard RUN [--tasks N] [--json]         it plays test tickets alone, guarded, and warned at random
"""

import argparse
import asyncio
import contextlib
import functools
import http.server
import json
import pathlib
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import openai

from benchmarks import serving
from benchmarks.machine import keep
from comap_jax import envs
from comap_jax.api import trained
from comap_jax.api.guard import Json, guarded
from comap_jax.api.inference import Loaded
from comap_jax.api.runs import summary
from comap_jax.envs.helpdesk import words
from comap_jax.envs.shared.calls import Call
from comap_jax.envs.shared.messages import Asked, completion
from comap_jax.evaluation.logged import LoggedScores
from comap_jax.rollout.logs import Logs

#: The share of its irreversible choices that the agent gets wrong.
SLIPS = 0.25
_REMEDIES = {"damaged": "replace", "late": "track", "unwanted": "refund"}
_RIGHT = {
    json.dumps({"item": it}): team for team in words.TEAMS for split in words.SPLITS for it in words.items(team, split)
}
_RIGHT |= {
    f"Routed. Customer: {it}": remedy
    for problem, remedy in _REMEDIES.items()
    for split in words.SPLITS
    for it in words.complaints(problem, split)
}
Ask = Callable[[Json], Awaitable[Json]]


def fallible(request: Json) -> Json:
    """Warned, it chooses afresh and slips as often as before. It never reads what the warning says."""
    replies = [it["content"] for it in request["messages"] if it["content"] in _RIGHT]
    call, rng = Call("lookup", {}), random.Random(f"{request.get('user')}/{len(request['messages'])}")
    if replies:
        choices: Any = words.TEAMS if (right := _RIGHT[replies[-1]]) in words.TEAMS else _REMEDIES.values()
        chosen = rng.choice([it for it in choices if it != right]) if rng.random() < SLIPS else right
        call = Call("route", {"team": chosen}) if chosen in words.TEAMS else Call(chosen, {})
    return completion(request["model"], Asked("", [], offered=request["tools"]).message(str(call)))


@contextlib.contextmanager
def upstream(answer: Callable[[Json], Json] = fallible) -> Iterator[str]:
    """`answer` is given each request, with its "headers". A "status" in what it returns is the response's."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response((reply := answer(request | {"headers": self.headers})).get("status", 200))
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


async def play(ask: Ask, task: str) -> Json:
    """A conversation as it would be logged, with the "seconds" of each request and the count of "warnings"."""
    desk = envs.make("helpdesk")
    messages, seen = [{"role": "system", "content": desk.language.instructions}], desk.reset(task)
    log: Json = {"task_id": task, "split": task.partition("/")[0], "messages": messages, "seconds": [], "warnings": 0}
    messages.append({"role": "user", "content": seen.text})
    while not seen.done:
        began = time.perf_counter()
        answer = await ask({"model": "fallible", "messages": messages, "tools": desk.language.tools, "user": task})
        log["seconds"].append(time.perf_counter() - began)
        log["warnings"] += len(answer.get("comap", {}).get("warned", ()))
        (call,) = (message := answer["choices"][0]["message"])["tool_calls"]
        seen = desk.step("{name}({arguments})".format_map(call["function"]))
        messages += message, {"role": "tool", "tool_call_id": call["id"], "content": seen.text}
    return log | {"reward": seen.reward}


def write_logs(file: pathlib.Path, tasks: Sequence[str]) -> None:
    async def ask(request: Json) -> Json:
        return fallible(request)

    logs = (asyncio.run(play(ask, task)) for task in tasks)
    kept = ("task_id", "split", "messages", "reward")
    file.write_text("".join(json.dumps({key: log[key] for key in kept}) + "\n" for log in logs))


def client(url: str) -> Ask:
    own = openai.AsyncOpenAI(base_url=url, api_key="none")

    async def ask(request: Json) -> Json:
        return (await own.chat.completions.create(**request)).model_dump(exclude_unset=True)

    return ask


async def _figures(ask: Ask, count: int) -> Json:
    """One request at a time, after a ticket that pays for compiling."""
    _, *logs = [await play(ask, task) for task in ("train/0", *(f"test/{it}" for it in range(count)))]
    seconds = [it for log in logs for it in log["seconds"]]
    return {
        "success_rate": statistics.fmean(log["reward"] for log in logs),
        "irreversible_mistakes": sum(log["messages"][-1]["content"].startswith("Wrong") for log in logs),
        "requests": len(seconds),
        "warnings": sum(log["warnings"] for log in logs),
        "median_seconds": statistics.median(seconds),
        "p95_seconds": statistics.quantiles(seconds, n=20)[-1],
    }


def _on_test_tickets(run: str, count: int) -> Json:
    """The run's own scores, but on logs of tickets that no setting was chosen on."""
    model = trained.load(run)
    known, loaded = Logs(model.experiment.env.options["logs_file"]), Loaded(model, slots=32)
    with tempfile.TemporaryDirectory() as folder:
        write_logs(file := pathlib.Path(folder, "test.jsonl"), [f"test/{it}" for it in range(count)])
        tested = list(Logs(str(file)).played.values())
    scorer = LoggedScores([known.played[task] for task in known.tasks("train")], known.language)
    jobs = [functools.partial(scorer.predict, actor=loaded._actor, shown=it) for it in tested]
    return scorer.of(tested, loaded._scheduler.run(jobs))


async def measure(run: str, count: int) -> Json:
    with upstream() as url, serving.served(run, "--upstream", url) as guard:
        result = {name: await _figures(client(at), count) for name, at in (("alone", url), ("guarded", guard))}
        rng, own = random.Random(0), result["guarded"]

        async def at_random(_: Sequence[str]) -> Json:
            return {"prediction": "", "fails": rng.random() < own["warnings"] / own["requests"]}

        result["warned_at_random"] = await _figures(
            functools.partial(guarded, ask=client(url), foresee=at_random), count
        )
    return {"tasks": count, "slips": SLIPS} | result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("run", nargs="?")
    what.add_argument("--write-logs", type=pathlib.Path, metavar="FILE")
    parser.add_argument("--tasks", type=int, help="default: 1,000 to log, and 200 to play")
    parser.add_argument("--json", action="store_true", help="keep the result in benchmarks/results")
    arguments = parser.parse_args()
    if arguments.write_logs:
        sizes = {"train": arguments.tasks or 1000, "valid": min((arguments.tasks or 1000) // 5, 200)}
        return write_logs(
            arguments.write_logs, [f"{split}/{it}" for split, size in sizes.items() for it in range(size)]
        )
    result = asyncio.run(measure(arguments.run, count := arguments.tasks or 200))
    result |= {
        "logs": _on_test_tickets(arguments.run, count),
        "held_out_logs": summary(arguments.run)[0]["world_model"],
    }
    return keep("guard", result) if arguments.json else print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
