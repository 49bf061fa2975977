"""Environments that are made of a user's own code: some typed functions, or a whole agent's loop."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from comap_jax.envs.protocol import Environment, Observation
from comap_jax.envs.shared import checks, needs
from comap_jax.envs.shared.calls import calls_in, joined
from comap_jax.envs.shared.messages import Asked, completion
from comap_jax.envs.shared.tools import ToolLanguage, tool
from comap_jax.errors import UserError

#: What a request may hold while training. The run decides how replies are sampled, and how long they may be.
_FIELDS = {"model", "messages", "tools", "tool_choice", "parallel_tool_calls", "user", "metadata", "store"}
_FIELDS |= {"temperature", "top_p", "seed", "max_tokens", "max_completion_tokens"}


class _OfTasks(Environment):
    """It has no snapshots, since a tool may act on the world. A reward of 1 or more is a success."""

    def __init__(self, tasks: Mapping[str, Sequence[Any]], step_limit: int) -> None:
        needs.packages("tools", "jsonschema", "openai", "pydantic")
        if not isinstance(tasks, Mapping) or not all(tasks.values()):
            raise UserError('Give the tasks of each split, as in {"train": [...], "test": [...]}.')
        self._tasks, self._sizes, self.step_limit = tasks, {name: len(own) for name, own in tasks.items()}, step_limit

    def tasks(self, split: str) -> Sequence[str]:
        return checks.numbered_tasks(type(self).__name__, split, self._sizes)

    def _task(self, name: str) -> Any:
        split, number = checks.split_and_number(type(self).__name__, name, self._sizes)
        return copy.deepcopy(self._tasks[split][number])

    def _ended(self, text: str, reward: Any) -> Observation:
        if not isinstance(reward, typing.SupportsFloat):
            raise UserError(f"A reward must be a number, not {repr(reward)[:80]}.")
        return Observation(text, (), float(reward), True, float(reward) >= 1)


class FunctionGame(_OfTasks):
    """A task is a dict with a "prompt". An episode's copy of it is its `state`, which a tool may take as an argument
    of that name. `reward(state)` is None while the episode goes on. Unless a call is "required", a reply with none
    ends it, as the state's "answer"."""

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]],
        reward: Callable[[dict[str, Any]], float | None],
        tasks: Mapping[str, Sequence[Mapping[str, Any]]],
        instructions: str = "Use the tools to do what the user asks.",
        step_limit: int = 16,
        tool_choice: str = "auto",
    ) -> None:
        super().__init__(tasks, step_limit)
        checks.among("FunctionGame", "tool_choice", tool_choice, ("auto", "required"))
        if not all(isinstance(it, Mapping) and "prompt" in it for own in tasks.values() for it in own):
            raise UserError('Each task of a FunctionGame must be a dict with a "prompt".')
        self._functions, self._reward = {it.__name__: (it, _arguments(it)) for it in tools}, reward
        schemas = [tool(name, inspect.getdoc(it) or "", _schema(own)) for name, (it, own) in self._functions.items()]
        self.language, self._state = ToolLanguage(instructions, schemas), dict[str, Any]()
        self._asked = Asked(instructions, [], schemas, schemas, must_call=tool_choice == "required")

    def reset(self, task: str) -> Observation:
        self._state = dict(self._task(task))
        return Observation(self._state["prompt"], self._asked.listed)

    def step(self, action: str) -> Observation:
        if not ((calls := calls_in(action)) or self._asked.must_call):
            self._state["answer"] = action
            return self._ended("", self._reward(self._state) or 0.0)
        text = f"Error: {fault}." if (fault := self._asked.fault(action)) else joined([self._run(*it) for it in calls])
        reward = self._reward(self._state)
        return Observation(text, self._asked.listed) if reward is None else self._ended(text, reward)

    def _run(self, name: str, given: dict[str, Any]) -> str:
        function, arguments = self._functions[name]
        state = {"state": self._state} if "state" in inspect.signature(function).parameters else {}
        try:
            result = function(**dict(arguments.model_validate(given)), **state)
        except (ValueError, LookupError) as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _arguments(function: Callable[..., Any]) -> Any:
    import pydantic

    hints, fields = typing.get_type_hints(function, include_extras=True), dict[str, Any]()
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "state" and name not in hints:
            raise UserError(f"Give the argument {name} of the tool {function.__name__} a type.")
        if name != "state":
            fields[name] = hints[name], ... if parameter.default is parameter.empty else parameter.default
    return pydantic.create_model(function.__name__, __config__={"extra": "forbid"}, **fields)


def _schema(arguments: Any) -> dict[str, Any]:
    """Titles only repeat the names beside them."""
    text = json.dumps(arguments.model_json_schema())
    return json.loads(text, object_hook=lambda it: {k: v for k, v in it.items() if k != "title" or isinstance(v, dict)})


class AgentLoop(_OfTasks):
    """`agent(client, task)` plays one episode through an `openai.AsyncOpenAI`, and returns its reward. Each of its
    requests is an observation, and the policy's action is the answer. They must all be of one growing conversation."""

    def __init__(
        self, agent: Callable[[Any, Any], Awaitable[float]], tasks: Mapping[str, Sequence[Any]], step_limit: int = 16
    ) -> None:
        super().__init__(tasks, step_limit)
        if not inspect.iscoroutinefunction(agent):
            raise UserError("An AgentLoop's agent must be an async function of a client and a task.")
        self._agent, self._loop = agent, asyncio.new_event_loop()
        self._running: Any = None
        first = self._begin(self.tasks(next(iter(tasks)))[0])
        self.language = ToolLanguage(first.system, first.tools)

    def reset(self, task: str) -> Observation:
        system, (opening, *earlier) = self._begin(task)[:2]
        if earlier:
            raise UserError("The agent's first request must hold one message of the user's, after any system text.")
        return self._seen(opening if system == self.language.instructions else f"{system}\n\n{opening}".strip())

    def step(self, action: str) -> Observation:
        if self._running.done():
            return Observation("", done=True)
        if fault := (before := self._asked).fault(action):  # No server would hand this to the agent.
            return self._seen(f"Error: {fault}.")
        self._answer.set_result(completion("agent", before.message(action)))
        if not self._until_asked():
            return self._ended("", self._running.result())
        if (self._asked.system, self._asked.texts[:-2]) != (before.system, before.texts):
            raise UserError("Each of the agent's requests must hold its last one's messages, the answer, and a reply.")
        return self._seen(self._asked.texts[-1])

    def close(self) -> None:
        self._abandon()
        self._loop.close()

    def _seen(self, text: str) -> Observation:
        if new := [it["function"]["name"] for it in self._asked.tools if it not in (self.language.tools or ())]:
            raise UserError(f"The tool {new[0]} is not as in the first task's first request, which must have them all.")
        return Observation(text, self._asked.listed)

    def _begin(self, task: str) -> Asked:
        self._abandon()
        self._running = asyncio.ensure_future(self._agent(self._client, self._task(task)), loop=self._loop)
        if not self._until_asked():
            raise UserError(f"In the task {task}, the agent returned {self._running.result()!r} without a request.")
        return self._asked

    def _until_asked(self) -> bool:
        """Runs the agent up to its next request, unless it ends first."""
        self._request, self._answer = self._loop.create_future(), self._loop.create_future()
        self._loop.run_until_complete(asyncio.wait([self._running, self._request], return_when=asyncio.FIRST_COMPLETED))
        if self._running.done():
            return False
        path, request = self._request.result()
        unknown = [name for name, value in request.items() if name not in _FIELDS and value]
        if path != "/chat/completions" or unknown:
            raise UserError(
                f"While training, the client answers plain chat completions, not {', '.join(unknown) or path}."
            )
        self._asked = Asked.of(request)
        return True

    def _abandon(self) -> None:
        if self._running and self._running.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._running)

    @functools.cached_property
    def _client(self) -> Any:
        import openai

        async def request(_: Any, cast_to: Any, options: Any, **__: Any) -> Any:
            if self._request.done():
                raise UserError("The agent made two requests at once. An episode is one conversation.")
            self._request.set_result((options.url, {**(options.json_data or {}), **(options.extra_json or {})}))
            return cast_to.model_validate(await self._answer)

        # Every call of the real client passes through this method, so none leaves the process.
        return type("Client", (openai.AsyncOpenAI,), {"request": request})(api_key="none", base_url="http://127.0.0.1")
