import json
import subprocess
import sys

import numpy as np
import pytest
import script

import vpcca


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    script.write_tables(folder)
    for name in ("one", "two"):
        (folder / name).mkdir()
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return script.run(folder / "one")


@pytest.fixture(scope="module")
def pair(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run([*torchrun, *local, script.__file__, folder / "two"], check=True, timeout=200)
    return [json.loads((folder / "two" / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_uneven_shards_give_the_whole_batchs_step_though_one_lacks_a_view(alone, pair):
    for process in pair:
        np.testing.assert_allclose(process["step"], alone["step"], rtol=1e-3, atol=1e-3)


def test_two_processes_fit_as_well_as_one(alone, pair):
    assert pair[0]["fit"]["error"] == pytest.approx(alone["fit"]["error"], abs=0.05)
    assert np.corrcoef(pair[0]["fit"]["phi"], alone["fit"]["phi"])[0, 1] > 0.99


@pytest.mark.parametrize(("method", "gap"), [("variational", 0.002), ("map", 0.002), ("svi", 0.1)])
def test_the_sparse_model_matches_one_process_though_a_shard_lacks_a_view(alone, pair, method, gap):
    assert pair[0]["sparse"][method] == pair[1]["sparse"][method]
    for name, expected in alone["sparse"][method].items():
        assert pair[0]["sparse"][method][name] == pytest.approx(expected, abs=gap), name


def test_every_process_ends_with_the_same_fit_even_with_no_seed(pair):
    assert pair[0]["fit"] == pair[1]["fit"]
    assert pair[0]["images"] == pair[1]["images"]


def test_the_first_process_alone_writes(folder, pair):
    assert [path.name for path in (folder / "two").glob("*.vpcca")] == ["fit_0.vpcca"]
    assert [process["command"] for process in pair] == [0, 0]
    assert vpcca.load(folder / "two" / "out" / "fit.vpcca").schema_.views.keys() == {"a", "b"}


def test_processes_with_rows_of_their_own_are_refused(pair):
    for process in pair:
        assert process["own_rows"].startswith("Process 1 has other data than process 0")
