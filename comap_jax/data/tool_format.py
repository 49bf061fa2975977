"""How a model reads and writes tool calls: as its chat template does, if that has tools, and otherwise plainly.

An episode's text holds each call in its one canonical spelling. Only its ids are in the model's format.
"""

import json
import re

import jinja2

from comap_jax.data.actions import parse_action
from comap_jax.envs.shared.calls import Call, calls_in, joined, results_in
from comap_jax.envs.shared.replies import split_thinking
from comap_jax.envs.shared.tools import Tools, every_call, manual
from comap_jax.models.tokenizer import Tokenizer

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class ToolFormat:
    """With no `tools`, a game describes its calls itself, and takes one at a time."""

    def __init__(self, tokenizer: Tokenizer, tools: Tools, listed: bool) -> None:
        self._tokenizer, self._tools, self._listed = tokenizer, list(tools), listed
        self.native = bool(tools)
        self.native = self.native and self._is_the_templates()

    def system(self, text: str) -> str:
        """The system message, with the tools."""
        if self.native:
            asked = [{"role": "user", "content": "Go."}]
            before, after = self._rendered([{"role": "system", "content": "SYSTEM"}, *asked], None).split("SYSTEM")
            whole = self._rendered([{"role": "system", "content": text}] * bool(text) + asked, self._tools)
            return whole.removeprefix(before).removesuffix(after)
        # Of a tool with no description, a policy that is held to the listed calls would learn nothing more.
        told = [
            it for it in self._tools if it["function"].get("description") or not (self._listed and every_call([it]))
        ]
        return text and text + manual(told)

    def read(self, written: str) -> str:
        """The action in a sample: its calls, or else all that it says."""
        if not self._tools:
            return parse_action(written)
        said = split_thinking(written)[1].strip()
        tagged = [Call.read(it) for it in _TAGGED.findall(said)]
        calls = list(filter(None, tagged)) if tagged and all(tagged) else calls_in(said) or calls_in(parse_action(said))
        return "\n".join(map(Call.canonical, calls)) or said

    def spelt(self, action: str) -> str:
        if not (self.native and (calls := calls_in(action))):
            return action
        return "\n".join(f"<tool_call>\n{json.dumps(it._asdict(), ensure_ascii=False)}\n</tool_call>" for it in calls)

    def heard(self, action: str, reply: str) -> str:
        """The reply to an action, as the policy reads it."""
        if not (self.native and (calls := calls_in(action))):
            return reply
        return "\n".join(f"<tool_response>\n{it}\n</tool_response>" for it in results_in(reply, len(calls)))

    def _is_the_templates(self) -> bool:
        """Whether our spelling of two calls and their results gives the very ids that the template does."""
        calls, results = [Call("look", {"at": 1}), Call("wait", {})], ["{}", "Done."]
        action, opening = "\n".join(map(str, calls)), [{"role": "user", "content": "Go."}]
        made = [{"type": "function", "function": it._asdict()} for it in calls]
        theirs = [{"role": "assistant", "content": "", "tool_calls": made}]
        theirs += ({"role": "tool", "content": it} for it in results)
        try:
            ours = [{"role": "system", "content": self.system("")}, *opening]
            ours += [{"role": "assistant", "content": self.spelt(action)}]
            ours += [{"role": "user", "content": self.heard(action, joined(results))}]
            wanted = self._tokenizer.wrapped.encode(
                self._rendered(opening + theirs, self._tools), add_special_tokens=False
            )
        except (TypeError, ValueError, jinja2.TemplateError):
            return False
        # What follows the last turn may go on with an empty think block.
        return self._tokenizer.conversation(ours)[: len(wanted)] == tuple(wanted)

    def _rendered(self, messages: list, tools: Tools | None) -> str:
        return self._tokenizer.wrapped.apply_chat_template(messages, tools=tools, tokenize=False)
