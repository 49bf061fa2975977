"""StableToolBench's solvable queries as an `Environment`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from comap_jax.envs.protocol import Environment, Immutable, Observation
from comap_jax.envs.shared import chat, checks, needs
from comap_jax.envs.shared.calls import SYNTAX, Call
from comap_jax.envs.stabletoolbench import expert, judging, queries
from comap_jax.envs.stabletoolbench.language import ANSWER, FINISH, GIVE_UP, StableToolBenchLanguage, opening
from comap_jax.envs.stabletoolbench.responses import Cache, Server, failure
from comap_jax.errors import UserError

_HOME = "~/.cache/StableToolBench"
_OVER = json.dumps({"response": "The episode is over."})


def build(
    judge: chat.Chat | None = None,
    simulator: chat.Chat | None = None,
    data_dir: str | None = None,
    cache_dir: str | None = None,
    use_templates: bool = False,
    server: str | None = None,
    server_timeout: float = 60.0,
    train_queries: str | None = None,
    reply_length: int = 1024,
) -> Environment:
    fix = f"Run: git clone --depth 1 https://github.com/THUNLP-MT/StableToolBench {_HOME}"
    data = needs.folder(data_dir, "STABLETOOLBENCH_DATA", _HOME, f"{queries.FOLDER}/*.json", fix)
    judge = chat.require(judge, "judge")
    checks.whole_number("stabletoolbench's reply_length", reply_length, 1)
    if server is None:
        apis: Cache | Server = Cache(_cache(data, cache_dir), chat.require(simulator, "simulator"), use_templates)
    elif cache_dir:
        raise UserError("Set stabletoolbench's server or its cache_dir, not both: a server reads its own cache.")
    else:
        apis = Server(server, server_timeout)
    catalogue = queries.load(data, Path(train_queries).expanduser() if train_queries else None)
    return StableToolBench(catalogue, apis, judge, reply_length)


def _cache(data: Path, given: str | None) -> Path | None:
    folder = Path(given).expanduser().absolute() if given else data / "server" / "tool_response_cache"
    if any(folder.glob("*/*_for_*/*.json")):
        return folder
    if given:
        raise UserError(
            f"{folder} holds no CATEGORY/TOOL_for_CATEGORY/API.json. Set cache_dir to the tool_response_cache "
            "folder, unzipped from: hf download stabletoolbench/Cache --repo-type dataset"
        )
    return None


class _Moment(NamedTuple):
    query: queries.Query
    calls: tuple[tuple[Call, str], ...] = ()
    over: bool = False


class StableToolBench(Immutable[_Moment]):
    language = StableToolBenchLanguage()
    step_limit = 12

    def __init__(self, catalogue: queries.Catalogue, apis: Cache | Server, judge: chat.Chat, reply_length: int) -> None:
        self._catalogue, self._apis, self._judge, self._reply_length = catalogue, apis, judge, reply_length

    def tasks(self, split: str) -> Sequence[str]:
        checks.among("stabletoolbench", "split", split, self._catalogue.splits)
        return self._catalogue.splits[split]

    def reset(self, task: str) -> Observation:
        self._moment = None  # A reset that fails must not leave the previous game running.
        if task not in self._catalogue.queries:
            raise UserError(f"stabletoolbench has no task {task!r}. Ids look like 'G1_instruction/588'.")
        self._moment = _Moment(self._catalogue.queries[task])
        return Observation(opening(self._moment.query))

    def step(self, action: str) -> Observation:
        query, calls, over = self._now
        if over:
            return Observation(_OVER, done=True)
        if (call := Call.read(action)) is None:
            return Observation(failure(f"Write one call, as {SYNTAX}."))
        if call.name == FINISH:
            return self._finish(call)
        if call.name not in query.apis:
            return Observation(failure(f"No such function name: {call.name}"))
        reply = self._apis.respond(query.apis[call.name], call.arguments)
        if len(reply) > self._reply_length:
            reply = reply[: self._reply_length] + "..."
        self._moment = _Moment(query, (*calls, (call, reply)))
        return Observation(reply)

    def expert(self) -> str:
        query, calls, _ = self._now
        return expert.next_action(query, calls)

    def _finish(self, call: Call) -> Observation:
        query, calls, _ = self._now
        kind, answer = call.arguments.get("return_type"), call.arguments.get("final_answer")
        if kind == GIVE_UP:
            reward = 0.0
        elif kind == ANSWER and answer is not None:
            reward = judging.score(self._judge, query.text, calls, str(answer))
        else:
            return Observation(failure(f"return_type must be {GIVE_UP}, or {ANSWER} with a final_answer."))
        self._moment = _Moment(query, calls, over=True)
        return Observation(_OVER, reward=reward, done=True, success=reward == 1)
