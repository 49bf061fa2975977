"""A final answer's score, by the stages of the official solvable pass rate."""

import re
import warnings
from collections.abc import Iterable

from comap_jax.envs.shared.calls import Call
from comap_jax.envs.shared.chat import Chat, ask

_SCORES = {"solved": 1.0, "unsure": 0.5, "unsolved": 0.0}
_VERDICT = re.compile(rf"((?:\bnot|n't|\bpartly|\bpartially) (?:\w+ )?)?\b({'|'.join(_SCORES)})\b")
_QUESTION = "Solved, Unsolved or Unsure?"
_ON_THE_ANSWER = (
    "Grade an answer to a request with one word. Solved: it gives all that was asked for. "
    "Unsolved: it apologises, evades or leaves a part out. Unsure: you cannot tell from the answer alone."
)
_ON_THE_CALLS = (
    "Grade an answer to a request with one word, given the calls behind it. Solved: calls that worked supply what "
    "was asked for. Unsolved: every call failed, or the answer contradicts them. Unsure: it cannot be checked."
)


def score(judge: Chat, request: str, calls: Iterable[tuple[Call, str]], answer: str) -> float:
    """Only a judge that is unsure of the answer is shown the calls."""
    if not answer.strip():
        return 0.0
    case = f"Request: {request}\nAnswer: {answer}"
    if (first := _grade(judge, _ON_THE_ANSWER, case)) != _SCORES["unsure"]:
        return first
    return _grade(judge, _ON_THE_CALLS, "\n".join([case, *(f"{call} gave: {reply}" for call, reply in calls)]))


def _grade(judge: Chat, rubric: str, case: str) -> float:
    reply = ask(judge, ("system", rubric), ("user", f"{case}\n{_QUESTION}"))
    if verdict := _VERDICT.search(reply.lower().replace(_QUESTION.lower(), "")):
        return 0.0 if verdict[1] else _SCORES[verdict[2]]
    warnings.warn("The judge gave no verdict, which counts as Unsolved. It may be too weak.", stacklevel=1)
    return 0.0
