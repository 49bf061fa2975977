"""An ordinary tool-calling loop. comap trains its model through this very code, which then runs against its server."""

import asyncio
import sys

import openai

from comap_jax import envs

SYSTEM = "Look up the order, then route it to the right team."
TOOLS = envs.make("helpdesk").language.tools[:2]  # The JSON schemas of lookup() and route(team).
OPTIONS = {"model": "agent", "tool_choice": "required"}
TASKS = {split: envs.make("helpdesk").tasks(split) for split in ("train", "test")}


async def route_ticket(client: openai.AsyncOpenAI, task: str) -> float:
    desk = envs.make("helpdesk")  # It stands for your own backend.
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": desk.reset(task).text}]
    for _ in range(2):
        (choice,) = (await client.chat.completions.create(messages=messages, tools=TOOLS, **OPTIONS)).choices
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = desk.step(f"{call.function.name}({call.function.arguments})").text
            if call.function.name == "route":
                return float(result.startswith("Routed"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


def build() -> envs.Environment:
    return envs.AgentLoop(route_ticket, TASKS)


if __name__ == "__main__":
    with asyncio.Runner() as runner:
        served = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="none")
        print(sum(runner.run(route_ticket(served, task)) for task in TASKS["test"]) / len(TASKS["test"]))
