"""A grid's cells are tokens, and the latest grid stands in for the history."""

import functools

import pytest

from comap_jax import envs
from comap_jax.data.episode import Step
from comap_jax.data.prompts import Prompting, Prompts, flatten
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import told
from comap_jax.grids import split_grid
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.rollout.transcript import Transcript

FORMS = {
    "spaced": lambda text: text,
    "packed": lambda text: text.replace(" ", ""),
    "barred": lambda text: "\n".join(f"| {row.replace(' ', ' | ')} |" for row in text.splitlines()),
    "symbols": lambda text: text.replace("#", "█").replace("_", ".").replace("X", "^").replace("O", "]"),
    "among words": lambda text: f"The board is now:\n{text}\nYour move.",
}


@functools.cache
def boards():
    env = envs.make("sokoban")
    return [env.reset(task).text for task in env.tasks("train")[:120]]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_cell_that_changes_is_one_token_in_a_place_of_its_own(form):
    tokenizer = train_tokenizer(list(map(form, boards()[:80])), grids=True)
    offsets = set()
    for board in boards()[80:]:
        ids = tokenizer.encode(form(board))
        assert tokenizer.decode(ids) == form(board)
        inside = [cell for row in board.splitlines()[1:-1] for cell in row.split()[1:-1]]
        (player,) = (index for index, token in enumerate(ids) if tokenizer.decode((token,)).endswith("P"))
        offsets.add((len(ids), player - inside.index("P")))
    assert len(offsets) == 1 and offsets.pop()[0] <= 21


@pytest.mark.parametrize(
    ("text", "grid"),
    [
        ("Go on.\n..#\n.@.\n...\nWhat now?", "..#\n.@.\n..."),
        ("ice hole\nyou ice\nice goal", "ice hole\nyou ice\nice goal"),
        ("One line.", ""),
        ("Places: sink.\nTask: put egg in sink.", ""),
    ],
)
def test_a_grid_is_found_among_words(text, grid):
    assert "".join(parts := split_grid(text)) == text
    assert parts[1] == grid


def test_the_default_language_knows_which_row_is_which_and_ignores_a_refusal():
    facts, nothing = envs.Language().facts, frozenset()
    assert facts(nothing, ".@.\n...\n...") != (known := facts(nothing, "...\n.@.\n..."))
    assert facts(known, "Nothing happens.") == known


def test_the_models_read_the_task_and_the_latest_grid():
    prompts = Prompts(Prompting(policy_system="", grids=True), train_tokenizer(["go"]), told(""))
    transcript = Transcript(prompts, envs.Language(), "", "Reach G.\n@..\n...\n..G")

    def read_after(reply):
        transcript.record(Step(prompts.action("go")), reply)
        return prompts.tokenizer.decode(flatten(transcript.history.drafting()))

    assert read_after(".@.\n...\n..G") == read_after("Nothing happens.") == "Reach G.\n.@.\n...\n..G<|end|>"
    refused = transcript.steps[-1]
    assert (refused.observation.text, refused.outcome.text) == ("Nothing happens.", ".@.\n...\n..G")
    assert read_after("A bell rings.") == "Reach G.\ngo\nA bell rings.\n.@.\n...\n..G<|end|>"


@pytest.mark.parametrize(("done", "foreseen"), [(True, "@H.\n...\n..G\nYou fall."), (False, "You fall.")])
def test_a_last_reply_with_no_grid_is_foreseen_after_the_grid_as_it_was(done, foreseen):
    prompts = Prompts(Prompting(policy_system="", grids=True), train_tokenizer(["go"]), told(""))
    transcript = Transcript(prompts, envs.Language(), "", "Reach G.\n@H.\n...\n..G")
    probed = transcript.as_foreseen("You fall.", Ending(done=done))
    transcript.record(Step(prompts.action("go")), "You fall.", Ending(done=done))
    (step,) = transcript.steps
    assert (step.observation.text, step.outcome.text, probed) == ("You fall.", foreseen, step.outcome)
