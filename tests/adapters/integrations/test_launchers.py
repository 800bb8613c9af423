"""`auto_shard` in the environments that launchers set up, before any engine runs."""

import json

import pytest

import crossfeed as cf

pytestmark = pytest.mark.one_backend


def tf_config(task, **jobs):
    cluster = {job: ["localhost:1"] * count for job, count in jobs.items()}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": task, "index": 0}})}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 4, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 3},
        {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0, "WORLD_SIZE": 1},
        {"PMI_SIZE": 2, "PMI_RANK": 0},
        {"PMIX_RANK": 1},
        {"HOROVOD_SIZE": 2, "HOROVOD_RANK": 0},
        tf_config("worker", worker=2),
        tf_config("chief", chief=1, worker=1),
    ],
)
def test_one_of_several_processes_is_refused(monkeypatch, variables):
    set_all(monkeypatch, variables)
    with pytest.raises(RuntimeError, match="every rank would read all the data"):
        cf.auto_shard()


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": 1, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0},  # A batch script that does not call srun.
        {"SLURM_NTASKS": 4, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0},
        {"OMPI_COMM_WORLD_SIZE": 1, "OMPI_COMM_WORLD_RANK": 0, "PMIX_RANK": 0},
        {"TF_CONFIG": "{}"},
        tf_config("chief", chief=1, ps=2, evaluator=1),
        tf_config("evaluator", worker=2, evaluator=1),
    ],
)
def test_a_process_on_its_own_gets_everything(monkeypatch, variables):
    set_all(monkeypatch, variables)
    assert cf.auto_shard() == {"num_shards": 1, "shard_index": 0}


@pytest.mark.parametrize("text", ["worker", "[]", '{"cluster": {"worker": 2}}'])
def test_an_unreadable_tf_config(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(RuntimeError, match="TF_CONFIG is no JSON description"):
        cf.auto_shard()
