import dataclasses

import pytest

from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.models.config import Lora


@pytest.mark.parametrize("name", configuration.packaged())
def test_every_packaged_config_builds_and_its_operative_config_rebuilds_it(name):
    served = ["Endpoint.url = 'http://127.0.0.1:1/v1'", "Endpoint.model = 'any'"]
    experiment, operative = configuration.load([name], ["Env.data_dir = 'some where'", *served])
    assert experiment.env.options["data_dir"] == "some where"
    assert configuration.load([], [], stored=operative)[0] == experiment


@pytest.mark.parametrize("name", ["alfworld_qwen3_4b", "alfworld_qwen3_8b"])
def test_the_qwen3_configs_take_the_peers_steps_and_an_overlay_gives_the_authors_hyper_parameters(name):
    ours = configuration.load([name], [])[0].rounds
    assert (ours.count * ours.steps, ours.tasks, ours.group_size, ours.epochs) == (150, 16, 8, 1)
    experiment, _ = configuration.load([name, "authors"], [])
    rounds, lora, prompting = experiment.rounds, experiment.model.lora, experiment.prompting
    terms = {term.name: term for term in rounds.terms}
    weights = [
        terms[term].weight
        for term in ("self_distillation", "refined_action", "revise", "refined_draft", "expert_action")
    ]
    assert weights == [0.5, 1.0, 0.01, 0.25, 0.5]
    assert (lora.rank, lora.alpha, lora.dropout, prompting.context_length) == (8, 16, 0.05, 2048)
    assert (rounds.learning_rate, experiment.packing.batch_decisions, rounds.epochs, rounds.count) == (2e-5, 16, 3, 3)
    assert (terms["self_distillation"].decay, experiment.labeling.tau_wm) == (0.99, 0.6)
    assert (experiment.agent.tau_p, experiment.agent.tau_q) == (0.5, 0.6)


def test_later_settings_win_and_the_warm_up_keeps_its_own_weights(tmp_path):
    (tmp_path / "shared.gin").write_text("include 'smoke'\nN = 7\nRounds.count = %N\nRounds.tasks = 5\n")
    mine = tmp_path / "mine.gin"
    mine.write_bytes(b"\xef\xbb\xbfinclude 'shared.gin'\r\nNextState.weight = 0\r\nRounds.tasks = 6\r\n")
    experiment, _ = configuration.load([str(mine)], ["Rounds.tasks = 9"])
    assert (experiment.model.preset, experiment.rounds.count, experiment.rounds.tasks) == ("micro", 7, 9)
    assert "next_state" not in experiment.round_objective.layout["world_model"]
    assert "next_state" in experiment.warmup_objective.layout["policy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nRounds.tsks = 1", r"mine.gin, line 2: Rounds has no setting 'tsks'"),
        ("\n\nRounds.terms = [@Nothing()]", r"mine.gin, line 3: .*Nothing"),
        ("Rounds.terms = [@NextState]", "Rounds.terms should be"),
        ("Rounds.terms = [@NextState(), @NextState()]", "same term twice"),
        ("Rounds.count = [1", "mine.gin"),
        ("Rounds.count = %UNSET", "UNSET"),
        ("\nseed = 3", r"mine.gin, line 2: seed alone is a macro.*Run.seed"),
        ("include 'mine.gin'", "includes itself"),
        ("warmpu/NextState.weight = 1", "no scope 'warmpu'"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "mine.gin").write_text(text)
    with pytest.raises(UserError, match=message):
        configuration.load([str(tmp_path / "mine.gin")], [])


@pytest.mark.parametrize(("binding", "meant"), [("workers=0", "Env.workers"), ("lr = 0.1", "Section.setting")])
def test_a_binding_without_its_section_is_refused(binding, meant):
    with pytest.raises(UserError, match=f"nothing uses. Did you mean {meant}"):
        configuration.load([], [binding])


def test_a_macro_may_be_set_again_overridden_or_kept_for_other_files(tmp_path):
    (mine := tmp_path / "mine.gin").write_text("SPARE = 1\nseed = 2\nRun.seed = %seed\n")
    assert configuration.load([str(mine)], ["seed = 3"])[0].run.seed == 3
    assert configuration.load([str(mine)], ["Run.seed = 4"])[0].run.seed == 4


def test_an_overlay_alone_goes_on_top_of_the_quickstart():
    assert configuration.load(["reward_free"], []) == configuration.load(["quickstart", "reward_free"], [])


@pytest.mark.parametrize("configs", [[], ["envs/helpdesk"], ["quickstart"], ["smoke"], ["sokoban_tiny"], ["mine.gin"]])
def test_naming_a_pretrained_model_selects_its_recipe_wherever_it_is_named(configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.gin").write_text("include 'smoke'\nModel.pretrained = 'some/model'\n")
    named = ["Model.pretrained = 'some/model'"]
    experiment = configuration.load(configs, [] if configs == ["mine.gin"] else named)[0]
    recipe = configuration.load(["base/pretrained"], named)[0]
    assert recipe.prompting.policy_system and recipe.optimizer.name == "adamw" and recipe.rounds.steps > 1
    assert (experiment.model.lora, experiment.optimizer) == (Lora(16, 32, 0), recipe.optimizer)
    assert experiment.rounds.learning_rate == recipe.rounds.learning_rate
    assert dataclasses.replace(experiment.prompting, grids=False) == recipe.prompting


def test_a_config_for_a_model_from_scratch_lends_a_pretrained_one_its_game_and_budget():
    ours = configuration.load(["workshop_tiny"], ["Model.pretrained = 'some/model'", "Lora.rank = 4"])[0]
    theirs = configuration.load(["workshop_tiny"], [])[0]
    assert (ours.env, ours.evaluation.fixed_episodes, ours.model.lora.rank) == (theirs.env, 32, 4)
    assert (ours.rounds.count, ours.rounds.steps, ours.rounds.real_steps) == (3, 1, 400)


@pytest.mark.parametrize(
    ("binding", "now"), [("Coaching.dagger = True", "Labeling"), ("Rounds.reviews = []", "Rounds.postprocessors")]
)
def test_a_name_that_is_gone_is_refused_with_its_replacement(binding, now):
    with pytest.raises(UserError, match=f"is now {now}"):
        configuration.load([], [binding])


@pytest.mark.parametrize(
    ("binding", "instead"),
    [
        ("Planner.step_cost = 0.2", "it is always 0.0"),
        ("ReferencePenalty.decay = 0.5", "it is always 1.0"),
        ("Endpoint.retries = -1", "it is always 3"),
        ("Endpoint.temperature = -1", "it is always 0.0"),
        ("LocalModel.temperature = -1", "it is always 0.0"),
        ("Mesh.data = 2", "what Mesh.fsdp and Mesh.tensor leave"),
        ("Env.memory_gb = 2", "half of the host"),
        ("warmup/NextState.probes = False", "Experiment.paper = True"),
    ],
)
def test_a_setting_that_is_gone_says_what_stands_in_its_place(binding, instead):
    with pytest.raises(UserError, match=f"no longer a setting: .*{instead}"):
        configuration.load([], [binding])


def test_a_stored_run_keeps_its_own_value_of_what_is_now_a_constant(tmp_path):
    fresh, operative = configuration.load(["sokoban_tiny"], [])
    old = operative + "\nPlanner.step_cost = 0.7\nwarmup/NextState.probes = False\nBatching.speculation = 3\n"
    (tmp_path / "config.gin").write_text(old)
    for experiment, stored_again in (
        configuration.load([], [], stored=old),
        configuration.load(["sokoban_tiny"], [], resumed=old),
        configuration.load([str(tmp_path / "config.gin")], []),
    ):
        terms = (experiment.warmup.terms, experiment.rounds.terms)
        assert [term.probes for own in terms for term in own if term.name == "next_state"] == [False, True]
        assert (experiment.agent.step_cost, experiment.identity()) == (0.7, fresh.identity())
        assert configuration.load([], [], stored=stored_again)[0] == experiment
    assert configuration.load(["sokoban_tiny"], [])[0].agent.step_cost == 0.0


def test_naming_a_preset_selects_the_recipe_for_a_model_from_scratch(tmp_path):
    (mine := tmp_path / "mine.gin").write_text("Model.preset = 'mini'\n")
    assert configuration.load([str(mine)], []) == configuration.load(["base/from_scratch", str(mine)], [])


@pytest.mark.parametrize("overlay", ["self_distillation", "methods/proplay"])
def test_an_overlay_that_teaches_the_hint_keeps_the_warm_up_of_an_earlier_one(overlay):
    def weights(*configs):
        return {term.name: term.weight for term in configuration.load(configs, [])[0].warmup.terms if term.weight}

    assert weights("sokoban_tiny", overlay) == weights("sokoban_tiny") | {"hinted_next_state": 0.2}
    assert weights("sokoban_tiny", "paper", overlay) == weights("sokoban_tiny", "paper")
    assert weights("helpdesk_smollm2", overlay) == weights("helpdesk_smollm2")
