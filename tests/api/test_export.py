"""The oracles are transformers and PEFT."""

import json
import types

import jax
import numpy as np
import pytest

import comap_jax
from comap_jax import envs
from comap_jax.api import exporting, trained
from comap_jax.backbones.settings import Model
from comap_jax.cli.main import main
from comap_jax.data.history import History
from comap_jax.data.prompts import flatten
from comap_jax.data.shards import Trajectories
from comap_jax.models.execution import Execution
from comap_jax.models.roles import ROLES
from tests.cli.running import comap

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))


def exported(source, folder, *options):
    assert main(["export", str(source), "--output", str(folder), *options]) == 0
    return folder


@pytest.mark.parametrize(
    ("source", "options"),
    [("run", []), ("lora_run", []), ("lora_run", ["--merge"])],
    ids=["whole", "adapters", "merged"],
)
@pytest.mark.slow
def test_transformers_and_peft_give_our_logits_and_our_greedy_draft(source, options, request, tmp_path):
    split, source = "imitation" if source == "run" else "round_1", request.getfixturevalue(source)
    folder, ours = exported(source, tmp_path / "out", *options), trained.load(source)
    episode = next(it for it in comap_jax.episodes(source, split) if len(it.steps) > 1)
    _, (history, step) = list(History.along(ours.prompts, episode))[:2]
    phrases, first = json.loads((folder / "comap.json").read_text())["prompts"], episode.steps[0]
    dialogues = {
        "policy": (phrases["policy_system"], episode.opening.text, first.action.text, first.observation.text),
        "world_model": (
            phrases["world_system"] + episode.opening.text,
            first.action.text,
            first.observation.text,
            step.action.text,
        ),
    }
    plain, theirs = ours.backbone.model.clone(execution=Execution(scan=True)), {}
    for role, prompt in zip(ROLES, (history.drafting(), history.predicting(step.action)), strict=True):
        turns = zip(("system", "user", "assistant", "user"), dialogues[role], strict=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / role)
        ids = tokenizer.apply_chat_template(
            [{"role": who, "content": text} for who, text in turns if text], add_generation_prompt=True
        )["input_ids"]
        assert tuple(ids) == flatten(prompt)
        adapters = (folder / role / "adapter_config.json").exists()
        loader = peft.AutoPeftModelForCausalLM if adapters else transformers.AutoModelForCausalLM
        theirs[role] = loader.from_pretrained(folder / role, dtype=torch.float32).eval(), torch.tensor([ids])
        with torch.no_grad():
            logits = theirs[role][0](theirs[role][1]).logits[..., : len(tokenizer)]
        variables = jax.device_get(ours.backbone.frozen | ours.weights[role])
        np.testing.assert_allclose(
            plain.apply(variables, [ids], method="logits")[..., : len(tokenizer)], logits, atol=1e-3
        )

    model, ids = theirs["policy"]
    most = ours.experiment.prompting.draft_tokens
    agent = comap_jax.load_agent(folder, bindings=["Evaluation.temperature = 0.0"])
    agent._game = agent._begin(episode.opening.text, turns=[(first.action.text, first.observation.text)])
    agent.act()
    greedy = model.generate(input_ids=ids, do_sample=False, max_new_tokens=most)[0, ids.shape[1] :]
    assert tuple(greedy.tolist()) == agent.last.draft.ids


@pytest.mark.slow
def test_an_agent_from_an_export_alone_takes_the_gated_actions_of_evaluation(copy, tmp_path):
    middle = np.median([step.p for episode in comap_jax.episodes(copy) for step in episode.steps])
    settings = [f"--set=Comap.{it}" for it in (f"tau_p = {middle:.4f}", "tau_q = 0.0", "tau_c = 0.0")]
    comap("eval", "--workdir", copy, *settings, "--set", "Evaluation.audit_episodes = 0", "--save", tmp_path / "played")
    folder = exported(copy, tmp_path / "out", *settings)
    copy.rename(tmp_path / "gone")
    agent, env, revised = comap_jax.load_agent(folder), envs.make("household"), set()
    for episode in Trajectories(tmp_path / "played").episodes("evaluation"):
        agent.reset(env.reset(episode.task).text, episode.task)
        reply = None
        for step in episode.steps:
            reply = env.step(agent.act(reply)).text
            assert (agent.last.action.text, agent.last.prediction.text) == (step.action.text, step.prediction.text)
            revised.add(agent.last.revised)
    assert revised == {True, False}


@pytest.mark.slow
def test_an_export_scores_as_its_run_did_without_the_code_that_only_trained_it(run, tmp_path, capsys):
    config = (folder := exported(run, tmp_path / "out")) / "config.gin"
    stored = "import absent\n" + config.read_text() + "\nRounds.terms = [@NextState(), @Mine()]\nMine.weight = 2\n"
    config.write_text(stored)
    scores = json.loads(comap("eval", "--workdir", folder, "--save", tmp_path / "saved"))
    recorded, world = comap_jax.summary(run)[1], scores.pop("world_model")
    assert world["calibration"]["error"] == pytest.approx(recorded["world_model_on_policy"]["calibration"]["error"])
    assert {name for name, score in scores.items() if score != recorded[name]} <= {"audit"}

    assert main(["report", str(run), str(tmp_path / "saved"), "--output", str(tmp_path / "both.html")]) == 0
    assert f"{scores['episodes']} tasks of test" in (tmp_path / "both.html").read_text().partition("saved, seed 0")[2]
    config.write_text(stored + "Experiment.agent = @Mine()")
    assert main(["eval", "--workdir", str(folder)]) == 2
    assert "Mine" in capsys.readouterr().err


def test_a_folder_is_never_overwritten_unasked(run, tmp_path, capsys):
    (tmp_path / "thesis.tex").touch()
    assert main(["export", str(run), "--output", str(tmp_path), "--overwrite"]) == 2
    folder = exported(run, tmp_path / "out", "--round", "0")
    assert main(["export", str(run), "--output", str(folder)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert json.loads((folder / "comap.json").read_text())["round"] == 0
    manifest = json.loads((exported(run, folder, "--overwrite") / "comap.json").read_text())
    assert (manifest["round"], sorted(path.name for path in tmp_path.iterdir())) == (1, ["out", "thesis.tex"])
    (folder / "comap.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(comap_jax.UserError, match="has format 3"):
        comap_jax.load_agent(folder)


@pytest.mark.parametrize("listed", [True, False], ids=["with a list of files", "of the first releases"])
def test_an_overwrite_replaces_only_what_the_export_wrote(run, tmp_path, capsys, listed):
    folder = exported(run, tmp_path / "out", "--round", "0")
    manifest, weights = json.loads((folder / "comap.json").read_text()), folder / "policy/model.safetensors"
    (folder / "comap.json").write_text(json.dumps(manifest | ({} if listed else {"files": None})))
    before, own = weights.read_bytes(), [folder / it for it in (".git/HEAD", "NOTES.md", "policy/LICENSE")]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    exported(run, folder, "--overwrite")
    assert weights.read_bytes() != before and [path.read_text() for path in own] == ["mine"] * 3
    for name in ("world_model/README.md", "policy/adapter_config.json"):
        (folder / name).write_text("mine")
        assert main(["export", str(run), "--output", str(folder), "--overwrite"]) == 2
        assert name in capsys.readouterr().err and (folder / name).read_text() == "mine"


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_an_adapter_is_refused_if_its_base_would_write_past_the_end_of_a_turn(bench, tmp_path, file):
    model = Model(pretrained=str(tmp_path))
    it = types.SimpleNamespace(experiment=types.SimpleNamespace(model=model), tokenizer=bench.tokenizer)
    (tmp_path / file).write_text(json.dumps({"eos_token_id": [0, bench.tokenizer.end_of_turn]}))
    exporting._check_adapter_stops(it, "policy")
    (tmp_path / file).write_text(json.dumps({"eos_token_id": 0}))
    with pytest.raises(comap_jax.UserError, match="--merge"):
        exporting._check_adapter_stops(it, "policy")
