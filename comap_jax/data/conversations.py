"""Reads demonstrations and logs from OpenAI `messages` or ShareGPT `conversations`, as JSON, JSON Lines or Parquet."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard, TypeVar

from comap_jax.data.actions import names_an_action, parse_action
from comap_jax.data.tool_logs import THOUGHTS, as_turns
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import MOST_REWARD
from comap_jax.errors import UserError
from comap_jax.files import locate

_ENVIRONMENT, _SYSTEM = ("user", "human", "tool", "function", "observation"), ("system", "developer")
_PLAYER = ("assistant", "gpt", "model")
_MOST_BYTES = 1 << 30
_SPACE = re.compile(r"\s*")
#: The keys with which data sets mark a turn or a record. Each has the value that means "learn it".
_MARKS = dict.fromkeys(("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True)
_MARKS |= {"train": True, "training": True, "trainable": True, "masked": False}
#: The same, for "it was won".
_OUTCOMES = dict.fromkeys(("success", "is_success", "won", "resolved", "kto_tag"), True)
#: Fields that would change what is learnt, and that nothing here honours.
_UNREAD = re.compile(
    r"(.*_)?(loss|mask|weight|train|training|trainable)s?(_.*)?|labels|(tool|function)_calls?|refusal|channel"
    r"|chosen|rejected(_.*)?|(image|audio|video)s?|documents"
)
_ACKNOWLEDGES = re.compile(
    r"\W*(?:ok|okay|sure|understood|got it|i understand)\b"
    r"(?:\W*|(.*\b(?:instructions?|rules|ready|understand)\b[^?]*))",
    re.IGNORECASE,
)
_OBSERVATION = re.compile(r"\A\s*Observation(?: \d+)?:\s*", re.IGNORECASE)
_Fields = dict[str, Any]
T = TypeVar("T")


class Conversation(NamedTuple):
    #: Its file and line.
    place: str
    opening: str
    #: What the player wrote, and the reply. The last may have none.
    turns: list[tuple[str, str | None]]
    success: bool
    #: For each turn, False if it is marked as not to be learnt.
    learnt: tuple[bool, ...]
    #: A run exported it, so its opening is as the model read it and its turns are bare actions.
    verbatim: bool
    #: For each turn, the thought that is kept apart from its text.
    reasoning: tuple[str, ...]
    #: What the player was told before the opening: system text, tools and rules.
    briefing: str = ""
    #: Where it says that it was played.
    task: str = ""
    split: str = ""
    #: For each turn, its reward and whether that ended the game, if they are known.
    endings: tuple[Ending, ...] = ()


class Log(NamedTuple):
    """A conversation as it went, of which nothing is imitated."""

    opening: str
    turns: list[tuple[str, str | None]]
    #: How it ended, if it says, and how each turn did.
    outcome: Ending | None
    endings: tuple[Ending, ...]
    task: str
    split: str


class _Message(NamedTuple):
    role: str
    text: str
    #: None if it is not marked.
    learnt: bool | None
    reasoning: str


def briefed(briefing: str, opening: str) -> str:
    """A run has one system message for all its episodes, so a conversation's own goes before its opening."""
    return f"{briefing.strip()}\n\n{opening}" if briefing.strip() else opening


def read(file: str) -> list[Conversation]:
    read = [(Conversation(place, *it), rules) for place, (it, rules) in _parsed(file, _conversation)]
    # Rules that every conversation begins with are the game's, which the run's own instructions stand in for.
    shared = len(read) > 1 and len({rules for _, rules in read}) == 1
    return [it if shared else it._replace(briefing=briefed(it.briefing, rules).strip()) for it, rules in read]


def logs(file: str) -> list[tuple[str, Log]]:
    """Each after its place."""
    return _parsed(file, log_of)


def log_of(record: Any) -> Log:
    """System text is left out, and so is a greeting. Messages of one side that follow each other are one."""
    fields, texts = _fields(record), list[str]()
    for _, given in as_turns(_messages(fields), faulty=True):
        role, text, *_ = _message(given | {"value": given.get("value") or ""})
        text = parse_action(text) if role in _PLAYER and names_an_action(text) else text
        if role in _SYSTEM or (role in _PLAYER and not texts):
            continue
        if (role in _PLAYER) == len(texts) % 2:
            texts.append(text)
        else:  # What a model says before a call is its thought.
            texts[-1] = text if "beside_a_call" in given else f"{texts[-1]}\n\n{text}"
    if not texts:
        raise ValueError("a conversation needs a message of the user's")
    turns, outcome = list(zip(texts[1::2], [*texts[2::2], None], strict=False)), None
    if fields.keys() & {*_OUTCOMES, "reward", "rewards", "score"} or isinstance(fields.get("label"), bool):
        won = _success(fields)
        reward: Any = fields.get("reward", fields.get("score", float(won)))
        over = won or _verdict(fields, {"done": True}, "over") is not False
        outcome = Ending(reward if _are_rewards([reward]) else float(won), over, won)
    endings = _endings({"done": True} | fields, len(turns), bool(outcome and outcome.success))
    return Log(
        texts[0],
        turns,
        outcome,
        endings,
        str(fields.get("task_id", fields.get("task", ""))),
        str(fields.get("split", "")),
    )


def _parsed(file: str, parse: Callable[[Any], T]) -> list[tuple[str, T]]:
    path = locate(file)
    try:
        if path.stat().length > _MOST_BYTES:
            raise UserError(f"{file} is over {_MOST_BYTES >> 30} GiB, and is read whole. Give a part of it.")
        stored = path.read_bytes()
        text = _json_lines(stored) if stored.startswith(b"PAR1") else stored.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the conversations in {file}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    read, line, counted = [], 1, 0
    try:
        for start, record in _records(text):
            line, counted = line + text.count("\n", counted, start), start
            read.append((f"{path.name}:{line}", parse(record)))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    except RecursionError as error:
        raise UserError(f"{file}, after line {line}: a record is nested too deeply.") from error
    except ValueError as error:
        raise UserError(f"{file}, line {line}: {error}.") from error
    if not read:
        raise UserError(f"{file} holds no conversations.")
    return read


def _json_lines(parquet: bytes) -> str:
    """A line for each row. A table gives every object the keys of all the others, as nulls, which are dropped."""
    import pyarrow.parquet

    try:
        rows = json.dumps(pyarrow.parquet.read_table(pyarrow.BufferReader(parquet)).to_pylist(), default=str)
    except pyarrow.ArrowException as error:
        raise OSError(str(error)) from error
    own = json.loads(rows, object_hook=lambda it: {key: value for key, value in it.items() if value is not None})
    return "\n".join(map(json.dumps, own))


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Each record and where it starts, whether they follow one another or are the items of one array."""

    def skip(start: int) -> int:
        return _SPACE.match(text, start).end()  # type: ignore[union-attr]

    decoder, at = json.JSONDecoder(), skip(0)
    in_array = text.startswith("[", at)
    if in_array:
        decoder.decode(text)  # It finds a missing comma or bracket.
        at = skip(at + 1)
    while at < len(text) and not (in_array and text[at] == "]"):
        record, end = decoder.raw_decode(text, at)
        yield at, record
        at = skip(end)
        at = skip(at + 1) if in_array and text[at] == "," else at


def _messages(fields: _Fields) -> list[Any]:
    listed = [fields[key] for key in ("messages", "conversations", "conversation", "traj") if key in fields]
    if not (listed and isinstance(listed[0], list)) or listed.count(listed[0]) < len(listed):
        raise ValueError('a record needs a list of "messages" or "conversations", and only one')
    return listed[0]


def _conversation(record: Any) -> tuple[tuple[Any, ...], str]:
    """Its fields but the place, and any rules that the assistant only acknowledged."""
    fields = _fields(record)
    briefing = [_content(fields[key])[0] for key in ("system", "system_prompt") if key in fields]
    said: list[_Message] = []
    for number, given in as_turns(_messages(fields)):
        message = _message(given)
        if message.role in _SYSTEM and not said:
            briefing.append(message.text)
        elif message.role in _SYSTEM or (message.role in _PLAYER) != len(said) % 2:
            raise ValueError(f"message {number} is out of turn: after any system text, user and assistant alternate")
        else:
            said.append(message)
    briefing += (_tools(fields[key]) for key in ("tools", "functions") if key in fields)
    verbatim, success = bool(_verdict(fields, {"verbatim": True})), _success(fields)
    rules = ""
    if not verbatim and _begins_with_rules(said):
        rules, said = said[0].text, said[2:]
    if len(said) < 2:
        raise ValueError("a demonstration needs an observation and an action")

    # A prefix that only some replies have is the game's own text.
    prefixed = not verbatim and all(_OBSERVATION.match(it.text) for it in said[2::2])
    opening, *replies = (_OBSERVATION.sub("", it.text) if prefixed else it.text for it in said[::2])
    turns = list(zip((it.text for it in said[1::2]), [*replies, None], strict=False))
    whole = _verdict(fields, _MARKS)
    learnt, reasoning = zip(*((False not in (whole, it.learnt), it.reasoning) for it in said[1::2]), strict=True)
    told = "\n\n".join(dict.fromkeys(filter(None, map(str.strip, briefing))))
    origin = str(fields.get("task", "")), str(fields.get("split", ""))
    endings = _endings(fields, len(turns), success)
    return (opening, turns, success, learnt, verbatim, reasoning, told, *origin, endings), rules


def _fields(given: Any) -> _Fields:
    """Those that say something: a table that was saved as JSON gives every record every column."""
    items = given.items() if isinstance(given, dict) else ()
    fields = {key.strip().lower(): value for key, value in items if value not in (None, [], {})}
    for key, value in fields.items():
        if key == "mask":
            raise ValueError('"mask" means opposite things in different data sets. Write "loss": true or false')
        if key not in _MARKS and value != "" and _UNREAD.fullmatch(key) and (key, value) != ("channel", "final"):
            raise ValueError(f'"{key}" is not supported. Write text alone, with "loss": false on a turn to leave out')
    return fields


def _verdict(fields: _Fields, meanings: dict[str, bool], what: str = "learnt") -> bool | None:
    """What the keys that are there agree on."""
    verdicts = set()
    for key in sorted(fields.keys() & meanings.keys()):
        if (value := str(fields[key]).strip().lower()) not in ("true", "1", "1.0", "false", "0", "0.0"):
            raise ValueError(f'"{key}" is {value[:40]}, but what it marks is either {what} or not: give true or false')
        verdicts.add((value[0] in "t1") == meanings[key])
    if len(verdicts) > 1:
        raise ValueError(f"a turn or a record is marked both as {what} and as not")
    return verdicts.pop() if verdicts else None


def _success(fields: _Fields) -> bool:
    """A record that gives no outcome is a win."""
    stated = _verdict(fields, _OUTCOMES | ({"label": True} if isinstance(fields.get("label"), bool) else {}), "won")
    if stated is not None:
        return stated
    rewards = fields.get("rewards")
    reward: Any = fields.get("reward", fields.get("score", sum(rewards) if _are_rewards(rewards) else 1))
    if not _are_rewards([reward]) or not (reward <= 0 or reward == 1):
        raise ValueError(f'a "reward" or "score" of {repr(reward)[:40]} may or may not be a win. Add "success"')
    return reward == 1


def _endings(fields: _Fields, count: int, success: bool) -> tuple[Ending, ...]:
    if (rewards := fields.get("rewards")) is None:
        return ()
    if not _are_rewards(rewards) or len(rewards) != count:
        raise ValueError('"rewards" must hold one number for each of the assistant\'s turns')
    done = success or _verdict(fields, {"done": True}, "over")
    # A loss that does not say so may have only run out of steps.
    return (*map(Ending, rewards[:-1]), *([] if done is None else [Ending(rewards[-1], done, success)]))


def _are_rewards(given: Any) -> TypeGuard[list[float]]:
    return isinstance(given, list) and all(isinstance(it, int | float) and abs(it) <= MOST_REWARD for it in given)


def _tools(given: Any) -> str:
    """LLaMA-Factory keeps the list as a string of JSON."""
    text, _ = _content(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    return "" if text.strip() in ("", "[]") else f"Tools: {text}"


def _begins_with_rules(said: list[_Message]) -> bool:
    """Data sets often begin with the rules, which the assistant only acknowledges. But a game may take "ok" too."""
    if len(said) < 4 or said[1].learnt or names_an_action(said[1].text):
        return False
    if not (answer := _ACKNOWLEDGES.fullmatch(said[1].text.strip())):
        return False
    if not (answer[1] or said[1].learnt is False or names_an_action(said[3].text)):
        raise ValueError(
            f'{said[1].text!r} may be an action, or only an answer to the rules. Mark it "loss": true if it is an '
            "action, and false if not"
        )
    return True


def _content(given: Any) -> tuple[str, str]:
    """The text and the thought in a string or a list of parts."""
    text, thought = "", ""
    for part in map(_fields, given if isinstance(given, list) else [{"text": given}]):
        if marked := part.keys() & _MARKS.keys():
            raise ValueError(f'"{min(marked)}" is on a part of a turn, but a turn is learnt whole or not at all')
        kind = part.get("type", "text")
        words = part.get("text", part.get(str(kind)))
        if not isinstance(words, str) or kind not in ("text", "input_text", "output_text", *THOUGHTS):
            raise ValueError("a message holds something other than text")
        text, thought = (text, f"{thought} {words}") if kind in THOUGHTS else (text + words, thought)
    (text + thought).encode()  # JSON can spell half of a character, which no tokenizer reads.
    return text.replace("\r\n", "\n"), thought


def _message(message: Any) -> _Message:
    fields = _fields(message)
    role = str(fields.get("role", fields.get("from")))
    if (kind := role.strip().lower()) not in (*_ENVIRONMENT, *_PLAYER, *_SYSTEM):
        raise ValueError(f"a message has the role {role[:40]!r}, and not user, assistant, human, gpt or system")
    text, thought = _content(fields.get("content", fields.get("value")))
    # Some servers give one thought under two names.
    thoughts = dict.fromkeys([*(_content(fields[key])[0] for key in THOUGHTS if key in fields), thought.strip()])
    learnt = _verdict(fields, _MARKS) if kind in _PLAYER else None
    return _Message(kind, text, learnt, " ".join(" ".join(thoughts).split()))
