import random

import numpy as np
import pytest

from comap_jax import envs
from comap_jax.errors import UserError
from comap_jax.rollout.tasks import hold_out

#: TextArena's codes for a cell. It draws a player on a target as any player.
CODES = {"#": 0, "_": 1, "O": 2, "*": 3, "X": 4, "P": 5, "S": 5}


def cells(text):
    return np.array([line.split() for line in text.splitlines()])


def published(text):
    """TextArena's game, set to this level."""
    board = cells(text)
    game = pytest.importorskip("textarena.envs.Sokoban.env").SokobanEnv(max_turns=10**6, num_boxes=1)
    game.reset(1, seed=0)
    game.state.error_allowance, game.num_boxes = 10**6, int((board == "X").sum())
    game.room_state = np.vectorize(CODES.get)(board)
    game.room_fixed = np.where(board == "#", 0, np.where(board == "O", 2, 1))
    game.player_position = np.argwhere(board == "P")[0]
    return game


@pytest.mark.parametrize("options", [{}, {"size": 7, "boxes": 2}])
def test_every_move_is_textarenas(options):
    env, rng, kinds = envs.make("sokoban", **options), random.Random(0), set()
    for task in env.tasks("test")[: 10 if options else 60]:
        seen = env.reset(task)
        theirs, board = published(seen.text), seen.text
        for _ in range(25):
            move = env.expert() if rng.random() < 0.5 else rng.choice(["up", "down", "left", "right"])
            before, seen, (done, _) = theirs.room_state.copy(), env.step(move), theirs.step(f"[{move}]")
            assert env.language.refuses(seen.text) == (before == theirs.room_state).all()
            board = board if env.language.refuses(seen.text) else seen.text
            np.testing.assert_array_equal(np.vectorize(CODES.get)(cells(board)), theirs.room_state)
            assert (seen.done, seen.success, seen.reward) == (done, done, float(done))
            kinds.add((int((before != theirs.room_state).sum()), done))
            if done:
                break
    assert kinds == {(0, False), (2, False), (3, False), (3, True)}


def test_it_keeps_the_contract_and_its_expert_wins_in_time():
    envs.check(env := envs.make("sokoban"))
    for task in env.tasks("test")[:100]:
        seen, steps = env.reset(task), 0
        while not seen.done:
            seen, steps = env.step(env.expert()), steps + 1
        assert seen.success and 3 <= steps <= env.step_limit


def test_no_walls_are_shared_between_splits_however_they_are_turned():
    env = envs.make("sokoban", train_tasks=1500, test_tasks=200)

    def layouts(tasks):
        walls = (cells(env.reset(task).text) == "#" for task in tasks)
        return {np.rot90(view, turns).tobytes() for own in walls for view in (own, own.T) for turns in range(4)}

    train, dev = hold_out(env.tasks("train"), 50, env.scene)
    assert len(dev) == 50 and len(train) > 1200
    train, dev, test = map(layouts, (train, dev, env.tasks("test")))
    assert not train & dev and not (train | dev) & test


@pytest.mark.parametrize("options", [{"size": 3}, {"size": "6"}, {"boxes": 0}, {"boxes": 50}, {"train_tasks": 10**9}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        envs.make("sokoban", **options)
