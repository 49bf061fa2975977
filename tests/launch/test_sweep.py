"""A sweep's warm-ups and its table."""

import json
import shutil

import pytest

from comap_jax.cli.main import main

SLICE, RUN = ("--topology", "v5e-16"), ("--workdir", "gs://bucket/run")


def test_a_slice_is_queued_for_only_once_its_warm_up_can_be_taken_over(cloud, hub):
    cloud.install_comap(hub)
    bucket = cloud.folder / "buckets/bucket/run"
    cloud.behave(f"""
        train*) case $* in
          *run/smoke*)
            until [[ -e $CLOUD/authors ]]; do sleep 1; done
            ls $CLOUD/slices >$CLOUD/early-$HOSTNAME
            until [[ -e $CLOUD/early-pod-0.0 && -e $CLOUD/early-pod-0.1 ]]; do sleep 1; done
            install -D /dev/null {bucket}/smoke/summary.json
            until [[ -e $CLOUD/no_reflection ]]; do sleep 1; done ;;
          *) touch $CLOUD/${{8##*/}} ;;
        esac ;;
        ablate*) echo "| a table of ${{*:5}} |" ;;""")
    # Of these, only `authors` changes the warm-up.
    variants = ("--each", "smoke", "--each", "ablations/no_reflection", "--each", "authors")
    output = cloud.tpu("sweep", *SLICE, *RUN, "--config", "smoke", *variants, "--max-slices", "3", "--no-selfcheck")

    assert "pod-1: Waiting for the warm-up of gs://bucket/run/smoke." in output and output.count("Waiting") == 1
    assert "pod-1" not in cloud.lines("early-pod-0.0")
    workdirs = [f"gs://bucket/run/{name}" for name in ("smoke", "no_reflection", "authors")]
    for arguments, environment in zip(cloud.arguments(), cloud.environments(), strict=True):
        assert environment["COMAP_PEERS"].splitlines() == [it for it in workdirs if it != arguments[-1]]
    assert ["ablate", *RUN, "--runs", *workdirs] in cloud.arguments("ablate")
    assert output.splitlines()[-4] == f"| a table of {' '.join(workdirs)} |"


def test_the_table_is_that_of_an_ablation_with_the_first_run_as_its_reference(run, tmp_path, capsys):
    def table(folder, *runs):
        assert main(["ablate", "--workdir", str(tmp_path / folder), "--runs", *map(str, runs)]) == 0
        return capsys.readouterr().out, json.loads((tmp_path / folder / "results.json").read_text())

    runs = [shutil.copytree(run, tmp_path / "sweep" / name / "seed-0") for name in ("z_base", "a_variant")]
    printed, results = table("sweep", *runs)
    assert {name: len(seeds) for name, seeds in results["variants"].items()} == {"z_base": 1, "a_variant": 1}
    assert printed.index("z_base") < printed.index("a_variant")
    assert (printed, results) == table("elsewhere", *runs)


def test_a_grid_gives_each_combination_a_workdir_and_its_own_bindings(cloud):
    grids = ("--grid", "Rounds.learning_rate = [1e-5, 3e-5]", "--grid", "Env.test_split = ['a/b [c]']")
    cloud.tpu("sweep", *SLICE, *RUN, "--config", "smoke", *grids, "--seed", "3", "--no-selfcheck")

    given = {it[it.index("--workdir") + 1]: it for it in cloud.arguments()}
    assert len(given) == 2
    for rate in ("1e-05", "3e-05"):
        own = given[f"gs://bucket/run/base,Env.test_split=a%2Fb%20%5Bc%5D,Rounds.learning_rate={rate}/seed-3"]
        assert [it for it in own if " = " in it] == ["Env.test_split = 'a/b [c]'", f"Rounds.learning_rate = {rate}"]


@pytest.mark.parametrize(
    ("grids", "cause"),
    [
        (["Experiment.agent = [@React()]"], "plain values"),
        (["Rounds.count = 3"], "a list"),
        (["Run.seed = [0, 1]"], "--seed"),
        (["Rounds.count = [1]", "Rounds.count=[2]"], "one setting"),
        (["Rounds.count = [1, 1]"], "each value once"),
    ],
)
def test_a_grid_that_cannot_be_swept_is_refused(cloud, grids, cause):
    assert cause in cloud.tpu("sweep", *SLICE, *RUN, *(f"--grid={grid}" for grid in grids), status=2)
    assert cloud.calls() == []
