"""What the agent and the customer are told about their tools, and how replies are read."""

from collections.abc import Iterable
from typing import Any

from comap_jax.envs.shared.calls import SYNTAX, Call, CallLanguage, describe
from comap_jax.envs.tau2.worlds import World

SAY, DONE = "say", "done"
MALFORMED = f'Error: write one call, as {SYNTAX}. To speak, write {SAY}({{"text": "..."}}).'


def say(text: str) -> str:
    return str(Call(SAY, {"text": text}))


class Tau2Language(CallLanguage):
    @classmethod
    def of(cls, world: World) -> "Tau2Language":
        return cls(
            f"You serve a customer, under this policy.\n\n{world.get_policy().strip()}\n\n"
            f"A command is one call on one line, written as {SYNTAX}. The calls are:\n{manual(world.get_tools())}\n"
            f"{describe(SAY, 'Speak to the customer, who sees nothing else.', {'text': {'type': 'string'}})}\n"
            f"{describe(DONE, 'End the conversation, once nothing is left to do.', {})}\n"
        )

    def refuses(self, text: str) -> bool:
        return text.lstrip().startswith("Error:")


def manual(tools: Iterable[Any]) -> str:
    schemas = (tool.openai_schema["function"] for tool in tools)
    return "\n".join(describe(it["name"], it["description"], _untitled(it["parameters"])) for it in schemas)


def _untitled(schema: Any) -> Any:
    """Titles repeat the names beside them."""
    if not isinstance(schema, dict):
        return schema
    return {key: _untitled(value) for key, value in schema.items() if not (key == "title" and isinstance(value, str))}
