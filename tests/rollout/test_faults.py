import time

import pytest

from comap_jax import envs
from comap_jax.envs.pool import Pool
from comap_jax.errors import UserError
from comap_jax.rollout import moves
from comap_jax.rollout.scheduler import Scheduler
from tests.envs.test_pool import Tally, reset, step, wait_for

RUBBISH = {
    "nothing": (lambda env: None, "NoneType"),
    "bytes": (lambda env: envs.Observation(b"At sink."), "text must be a string"),
    "half a character": (lambda env: envs.Observation("\ud800"), "valid Unicode"),
    "too long": (lambda env: envs.Observation("a" * 5_000_000), "at most"),
    "no number": (lambda env: envs.Observation("At sink.", reward=float("nan")), "finite"),
    "a leak": (lambda env: vars(env).update(leak=b"x" * 300_000_000) or envs.Observation("Fine."), "over its limit"),
}


@pytest.mark.parametrize("kind", RUBBISH)
def test_rubbish_and_leaks_are_counted_and_played_again_and_stop_the_run_if_they_persist(kind, tmp_path):
    fault, cause = RUBBISH[kind]

    class Faulty(envs.Environment):
        tasks = step = None

        def reset(self, task):
            if task == "always" or not (tmp_path / "once").exists():
                (tmp_path / "once").touch()
                return fault(self)
            return envs.Observation("Sound.")

    with Pool(Faulty, workers=1, memory_gb=0.25) as pool:
        scheduler = Scheduler({}, pool, slots=1)
        assert scheduler.run([lambda slot: slot.call(moves.reset, "once")]) == [envs.Observation("Sound.")]
        assert (scheduler.usage["restarted_episodes"], scheduler.usage["replaced_workers"]) == (1, kind == "a leak")
        with pytest.raises(UserError, match=f"failed 3 times.*{cause}"):
            scheduler.run([lambda slot: slot.call(moves.reset, "always")])


def test_other_work_is_done_while_a_slow_game_is_waited_for_and_only_then(tmp_path):
    pieces = []

    def meanwhile():
        pieces.append((tmp_path / "go").touch())
        return len(pieces) < 3

    with Pool(Tally, 1, timeout=60) as pool:
        scheduler = Scheduler({}, pool, 1)
        scheduler.run([lambda slot: slot.call(lambda env: time.sleep(0.2))], meanwhile=meanwhile)
        assert not pieces  # Nothing had yet shown the game to be slow.
        scheduler.run([lambda slot: slot.call(wait_for, tmp_path / "go")], meanwhile=meanwhile)
        assert 1 <= len(pieces) <= 3


def test_out_of_order_a_stuck_environment_holds_up_only_its_own_episode(tmp_path):
    async def stuck(slot):
        await slot.call(wait_for, tmp_path / "go")
        return await slot.call(reset, "freed")

    async def free(slot):
        await slot.call(reset, "")
        texts = [await slot.call(step, letter) for letter in "abc"]
        (tmp_path / "go").touch()
        return texts

    with Pool(Tally, 2, timeout=60) as pool:
        assert Scheduler({}, pool, 2, in_order=False).run([stuck, free]) == ["freed", ["a", "ab", "abc"]]
        assert pool.replaced == 0
