"""The kernel benchmark times launches of the size that a shard makes."""

import numpy as np
import pytest

from benchmarks import kernels


@pytest.mark.parametrize("case", ["gather", "SGD"])
def test_each_timed_launch_is_a_clients_full_block_of_fresh_rows(case, monkeypatch):
    monkeypatch.setattr(kernels.torch, "set_num_threads", lambda _: None)  # it would outlast the test
    bench, launches = kernels.Bench("cpu", launches=2, rounds=1, copy_bytes=2**10), []
    monkeypatch.setattr(bench.device, "compile", lambda *_: lambda *arguments: launches.append(arguments))
    bench.ours(kernels.CASES[case][0], 128)
    assert [arguments[-1] for arguments in launches] == [2**20 // (4 * 128)] * 6
    places = [array for arguments in launches for array in arguments[:-1] if array.dtype == np.int32]
    assert len(np.unique(np.concatenate(places)[:, 0])) == 6 * 2048
