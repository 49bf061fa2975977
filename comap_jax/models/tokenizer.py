"""Text to token ids and back, and a chat template cut into the pieces that go between messages."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from comap_jax.errors import UserError

Tokens = tuple[int, ...]
OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
_GENERATION = "generation_config.json"
#: A chat whose messages begin and end with the kinds of character that tokenizers join to their neighbours.
_SAMPLE = tuple(
    zip(
        ("system", "user", "assistant", "user", "assistant", "user"),
        ("Play the game.", "You see a desk", "go to desk 1", "2 mugs are here!", 'take({"it": "mug"})', "[Done]"),
        strict=True,
    )
)


@dataclasses.dataclass(frozen=True)
class Template:
    """What the chat template writes around messages."""

    before_system: Tokens
    before_first_user: Tokens
    #: The same, when there is no system message.
    before_lone_user: Tokens
    #: Before an assistant turn that is history.
    before_assistant: Tokens
    #: Before the assistant turn being generated, with thinking off. Only here does Qwen3 add an empty think block.
    before_generation: Tokens
    #: After an assistant turn. Its first token is the one that ends a turn.
    before_user: Tokens
    #: If it has a thinking mode: what goes before a turn that is to think, and the tokens around a think block.
    before_thinking: Tokens = ()
    think_marks: Tokens = ()


class Tokenizer:
    """A transformers tokenizer, used so that text can never spell a control token."""

    def __init__(self, wrapped: Any, ends: Iterable[int] = ()) -> None:
        """`ends` are tokens that stop generation, besides the one that ends a turn."""
        self.wrapped = wrapped
        self.size: int = len(wrapped)
        self._backend = wrapped.backend_tokenizer
        ends = {wrapped.eos_token_id, *ends} - {None}

        # What the template writes is a control token even if it is not marked special, as Qwen3's <think> is not.
        blank = [(role, "MESSAGE") for role, _ in _SAMPLE]
        controls = ends.union(self._whole(blank), self._whole(blank[:2], thinking=True))
        described = json.loads(self._backend.to_str()) | {"truncation": None, "padding": None}
        for token in described["added_tokens"]:
            token["special"] |= token["id"] in controls and not token["content"].isspace()
        self._plain = _plain(described)
        if not self._adds_up():  # SentencePiece puts a space before a text, which a message within a chat lacks.
            self._plain = _plain(json.loads(json.dumps(described), object_hook=_without_prefix))
            if not self._adds_up():
                raise UserError(
                    f"The chat template of {wrapped.name_or_path} cannot be built a turn at a time: its tokens run "
                    "across the edges of a message, or it writes a turn differently later on. Use another model."
                )
        self.template = self._cut_template()
        self.end_of_turn = self.template.before_user[0]
        self.stops = frozenset({self.end_of_turn, *ends})

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json. Save the model's tokenizer beside its weights.")
        try:
            # A model's config may choose a class that builds its tokenizer otherwise than tokenizer.json says.
            is_a_model = (folder / "config.json").exists()
            kind = transformers.AutoTokenizer if is_a_model else transformers.PreTrainedTokenizerFast
            wrapped, ends = kind.from_pretrained(folder, trust_remote_code=False), end_tokens(folder)
        except Exception as error:  # tokenizers raises no narrower kind.
            raise UserError(
                f"Cannot read the tokenizer or the generation settings in {folder} ({str(error)[:200]}). "
                "If a file there is a Git LFS pointer, run `git lfs pull`."
            ) from error
        return cls(wrapped, ends)

    def save(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder)
        ends = {"eos_token_id": sorted(self.stops), "pad_token_id": self.end_of_turn}
        (folder / _GENERATION).write_text(json.dumps(ends, indent=2) + "\n")

    def encode(self, text: str) -> Tokens:
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)

    def conversation(self, messages: Sequence[Mapping[str, str]]) -> Tokens:
        """The prompt for the assistant's next turn."""
        pieces = self._cut(*(message["role"] for message in messages))
        contents = (*(self.encode(message["content"]) for message in messages), ())
        return tuple(token for pair in zip(pieces, contents, strict=True) for run in pair for token in run)

    def decode(self, tokens: Tokens) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def _cut_template(self) -> Template:
        system, first_user, assistant, user, generation = self._cut("system", "user", "assistant", "user")
        if not user:
            raise UserError(f"The chat template of {self.wrapped.name_or_path} does not mark where turns end.")
        template = Template(system, first_user, self._cut("user")[0], assistant, generation, user)
        marks = tuple(map(self._backend.token_to_id, (OPEN_THOUGHT, CLOSE_THOUGHT)))
        if None in marks or marks[0] not in generation:
            return template
        thinking = self._cut("system", "user", thinking=True)[-1]
        return dataclasses.replace(template, before_thinking=thinking, think_marks=marks)

    def _adds_up(self) -> bool:
        """Whether the template's pieces and the messages, tokenised apart, give the ids of the whole chat."""
        try:
            it = self._cut_template()
        except LookupError:
            return False
        later = (it.before_assistant, it.before_user) * 2
        for chat, first in ((_SAMPLE, (it.before_system, it.before_first_user)), (_SAMPLE[1:], (it.before_lone_user,))):
            runs = (piece + self.encode(text) for piece, (_, text) in zip((*first, *later), chat, strict=True))
            if sum(runs, ()) + it.before_generation != self._whole(chat):
                return False
        return True

    def _cut(self, *roles: str, thinking: bool = False) -> list[Tokens]:
        """The tokens before, between and after messages with these roles, as they are within the whole chat."""
        chat = [(role, f"MESSAGE{index}") for index, role in enumerate(roles)]
        rest, pieces = self._whole(chat, thinking), []
        for own in (self.encode(text) for _, text in chat):
            if (at := next((at for at in range(len(rest)) if rest[at : at + len(own)] == own), None)) is None:
                raise LookupError("A message shares a token with the template.")
            pieces.append(rest[:at])
            rest = rest[at + len(own) :]
        return [*pieces, rest]

    def _whole(self, chat: Sequence[tuple[str, str]], thinking: bool = False) -> Tokens:
        messages = [{"role": role, "content": text} for role, text in chat]
        try:
            text = self.wrapped.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
            )
        except (ValueError, jinja2.TemplateError):
            text = ""
        if not all(content in text for _, content in chat):
            raise UserError(
                f"The tokenizer of {self.wrapped.name_or_path} has no chat template with a system turn. "
                "Use an instruction-tuned model."
            )
        if not thinking and text.rstrip().endswith(OPEN_THOUGHT):  # This template always thinks, so it thinks nothing.
            text += f"\n{CLOSE_THOUGHT}\n\n"
        return tuple(self.wrapped.encode(text, add_special_tokens=False))


def end_tokens(folder: Path) -> list[int]:
    """Those at which transformers stops the model in `folder`."""
    source = next((name for name in (_GENERATION, "config.json") if (folder / name).exists()), None)
    ends = transformers.GenerationConfig.from_pretrained(folder, source).eos_token_id if source else None
    return [ends] if isinstance(ends, int) else ends or []


def _plain(described: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    backend.encode_special_tokens = True
    return backend


def _without_prefix(part: dict[str, Any]) -> dict[str, Any]:
    """A part of tokenizer.json, less the space that it would put before a text."""
    changes: dict[str, dict[str, Any]] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
        "Prepend": {"type": "Sequence", "normalizers": []},
    }
    return part | changes.get(part.get("type", ""), {})
