import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import grpc
import ml_dtypes
import numpy as np
import pytest

from benchmarks import __main__ as everything
from benchmarks import breadth, chart, cost_model, gpu_check, needs, peers
from benchmarks.child import Child, ChildFailed
from benchmarks.rounds import NotRun, Result, Timed, interleave
from benchmarks.run import Run
from benchmarks.targets import speed
from benchmarks.workloads import EPS, INITIAL_ACCUMULATOR, LR, WORKLOADS, Trainer, WrongRows


class ReferenceTrainer(Trainer):
    def __init__(self, workload, *, lost_push=None, stale=False, wire=np.float32):
        super().__init__(workload)
        shape = len(workload.sizes), max(workload.sizes), workload.width
        self.weights = np.random.default_rng(0).uniform(-0.1, 0.1, shape).astype(np.float32)
        self.squares = np.full_like(self.weights, INITIAL_ACCUMULATOR)
        self.tables = np.arange(len(workload.sizes))[:, None]
        self.lost_push, self.stale, self.wire, self.pushes = lost_push, stale, wire, 0

    def step(self, batch):
        bag = self.workload.bag
        if not (self.stale and self.pushes):
            self.out[...] = self.rows(self.ids[batch]).reshape(*self.out.shape[:2], bag, -1).sum(axis=2)
        self.pushes += 1
        if self.pushes != self.lost_push:
            g = np.zeros_like(self.weights)
            np.add.at(g, (self.tables, self.ids[batch]), self.gradient.repeat(bag, axis=1))
            g = g.astype(self.wire).astype(np.float32)
            self.squares += g * g
            self.weights -= LR * g / (np.sqrt(self.squares) + EPS)

    def drain(self):
        pass

    def rows(self, ids):
        return self.weights[self.tables, ids].astype(self.wire).astype(np.float32)


def check_after_two_rounds(bag=1, rounding=0, **behaviour):
    workload = dataclasses.replace(WORKLOADS["clicks"].tiny(), sizes=(3, 2000), width=4, bag=bag)
    trainer = ReferenceTrainer(workload, **behaviour)
    trainer.rounding = rounding
    trainer.warm_up()
    trainer.round()
    trainer.check()


@pytest.mark.parametrize("way", [{}, {"bag": 8}, {"wire": ml_dtypes.bfloat16, "rounding": 2**-8}])
@pytest.mark.parametrize(
    ("fault", "culprit"),
    [({"lost_push": 2}, "last lookup"), ({"lost_push": 8}, "stored rows"), ({"stale": True}, "last lookup")],
)
def test_system_that_skips_work_is_caught(way, fault, culprit):
    check_after_two_rounds(**way)
    with pytest.raises(WrongRows, match=culprit):
        check_after_two_rounds(**way, **fault)


def test_system_that_rounds_without_saying_so_is_caught():
    with pytest.raises(WrongRows):
        check_after_two_rounds(wire=ml_dtypes.bfloat16)


def test_systems_take_turns_and_one_that_fails_its_check_loses_its_figures():
    turns = []

    class System(Timed):
        def __init__(self, name):
            self.name = name

        def figures(self):
            turns.append(self.name)
            return {"step": len(turns)}

        def check(self):
            if self.name == "b":
                raise WrongRows("wrong")

    results = interleave({name: lambda name=name: System(name) for name in "ab"}, rounds=2)
    assert turns == list("ababab")
    assert results == {"a": Result({"step": [3, 5]}), "b": Result(failed="WrongRows: wrong")}


def test_target_is_judged_against_the_best_peer_and_not_at_all_if_one_failed():
    results = {
        "ours": Result({"step": [1, 2, 9]}),
        "slow": Result({"step": [10]}),
        "fast": Result({"1 thread": [8], "2 threads": [5]}),
        "absent": Result(not_run="no"),
        "broken": Result(failed="yes"),
    }

    def judged(*others, **options):
        verdict = speed("", results, "ours", others, 3, **options)
        return verdict.measured, verdict.mark

    assert judged("slow", "absent") == (5, "holds")
    assert judged("slow", "fast") == (2.5, "MISSED")
    assert judged("slow", "fast", slowest=True) == (5, "holds")
    assert judged("slow", "broken") == (None, "failed")
    assert judged("absent") == judged("slow", "absent", slowest=True) == (None, "not run")


def test_heavy_peer_is_not_installed_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "ROOT", tmp_path)
    with pytest.raises(NotRun, match="--all-peers"):
        peers.prepare("fbgemm", install_heavy=False)


def test_peer_that_does_not_answer_is_given_up_and_ended():
    child = Child(timeout=0.01)
    with pytest.raises(ChildFailed, match="no answer"):
        child.load("time:sleep", 60)
    assert not Path(f"/proc/{child.process.pid}").exists()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Runs a benchmark at tiny sizes, on servers and peers that all share, and returns its JSON."""
    folder = tmp_path_factory.mktemp("benchmarks")
    common = ["--quick", "--rounds=1", "--peer-threads=1", f"--folder={folder}", f"--json={folder / 'json'}"]
    with Run(None) as run:

        def report(module, *arguments):
            run.options, run.results = module.parse_options([*arguments, *common]), {}
            assert module.report(run) == 0
            return json.loads(run.options.json.read_text())

        yield report


def test_targets_are_measured_printed_and_drawn(report, capsys, tmp_path):
    systems = ["auto", "log", "grpc", "torch", "disk", "rpc-tcp"]
    parts = ["steps", "lookups", "rows", "memory", "start", "gradients"]
    document = report(everything, "--workloads", "clicks", "--systems", *systems, "--parts", *parts)
    printed = capsys.readouterr().out
    for what in (
        "same host",
        "gRPC only",
        "log on",
        ".torch",
        "2,000 rows",
        "for a row",
        "serve",
        "coalesce",
    ):
        assert re.search(rf"{what}.* \| -?[\d.]+(×| B| s) \| .* \| (holds|MISSED) \|", printed), what
    assert re.search(r"p99 \| [\d.]+ ms", printed)

    (file := tmp_path / "figures.json").write_text(json.dumps(document))
    chart.main([str(file), "--out", str(tmp_path / "chart.svg")])
    bars = [float(x.get("width")) for x in ElementTree.parse(tmp_path / "chart.svg").iterfind("{*}rect")]
    times = [Result(**document["results"]["clicks"][x]).median() for x in systems if x != "disk"]
    np.testing.assert_allclose(np.divide(bars, max(bars)), np.divide(times, max(times)), atol=0.001)


def test_breadth_sorts_the_worst_case_first(report):
    names = ["numpy-first-touch", "numpy-bags", "numpy-compute", "torch-bags", "jax-tiny", "unary-tiny"]
    cases = report(breadth, "--peers", "rpc-tcp", "--cases", *names)["cases"]
    assert {case["what"] for case in cases} == set(names)
    assert (ratios := [case["measured"] for case in cases]) == sorted(ratios)


def test_cost_model_labels_its_predictions_and_prints_its_error(report, capsys, monkeypatch):
    monkeypatch.setattr(cost_model, "FITTED", cost_model.FITTED[:1] + cost_model.FITTED[4:7])
    monkeypatch.setattr(cost_model, "CHECKED", cost_model.CHECKED[-1:])
    (sample,) = report(cost_model)["checked"]
    assert sample["worker"] > 0 and sample["shards"] > 0
    assert re.search(r"worst \d+%.*PREDICTIONS.*1,000 workers, 64 GPUs", capsys.readouterr().out, re.DOTALL)


def test_cost_model_finds_known_costs_and_the_bottleneck():
    known = cost_model.Model([7, 6, 5, 4, 3, 2, 1], [0, 2, 3, 0, 5, 0, 7], serial=0.4)
    counts = np.random.default_rng(0).integers(1, 9, (20, 7))
    fitted = cost_model.Model.fit([cost_model.Sample("", x, *known.lone(x)) for x in counts])
    for found, expected in zip(dataclasses.astuple(fitted), dataclasses.astuple(known), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    for workers, link, gpu, bottleneck in [
        (1, 1, 1e9, "a worker's round trip"),
        (1000, 1e9, 1e9, "a shard's CPU"),
        (1000, 1e-3, 1e9, "a shard's network"),
        (1000, 1e9, 1e-3, "GPU memory"),
    ]:
        limits = known.limits([1, 8, 8, 9, 9, 9, 9], workers, link, gpu)
        assert max(limits, key=limits.get) == bottleneck


def test_stage_that_runs_out_of_time_is_ended():
    outcome = gpu_check.run_stage("slow", ["timeit", "import time; time.sleep(60)"], "cpu", limit=0.1)
    assert outcome.failure == "out of time"
    assert outcome.seconds < 60


@pytest.fixture
def check_without(tmp_path, monkeypatch):
    """Runs `gpu_check` as if some needs were missing. Its `tests` stage fails, and the others print their device."""
    run_stage, out = gpu_check.run_stage, tmp_path / "report.md"
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--devices=cpu", f"--out={out}"])

    def run(*missing):
        commands = {}

        def run_stand_in(stage, arguments, *rest):
            commands[stage] = arguments
            code = (
                "1 / 0"
                if stage == "tests"
                else "import os; print('on', os.environ['EMBEDSHARD_TEST_DEVICES'])"
            )
            return run_stage(stage, ["timeit", "-n1", "-r1", code], *rest)

        assert set(missing) <= needs.programs("cpu").keys()
        programs = {"numpy": "print(2.5)"} | dict.fromkeys(missing, "import not_installed")
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="True"):
            patch.setattr(gpu_check, "run_stage", run_stand_in)
            patch.setattr(needs, "programs", lambda _: programs)
            gpu_check.main()
        return commands, out.read_text()

    return run


def test_gpu_check_goes_on_after_a_failed_stage_and_installs_no_peer(check_without):
    commands, text = check_without()
    assert re.search(r"numpy 2.5.*\| tests \| FAILED.*\| steps \| passed.*on cpu", text, re.DOTALL)
    module, *arguments = commands["steps"]
    systems = everything.parse_options(arguments).systems
    assert module == everything.__package__ and "rpc-tcp" in systems
    assert not any(peers.PEERS[name].packages for name in systems if name in peers.PEERS)


def test_gpu_check_names_what_is_missing_and_runs_the_rest(check_without):
    commands, text = check_without("torch", "pytest-xdist", "typer")
    assert "Missing: typer (ModuleNotFoundError: No module named 'not_installed')" in text
    assert "| kernels | FAILED: not run without torch |" in text and commands.keys() == {"tests", "steps"}
    assert "tests/store" in commands["tests"] and not re.search(
        "torch|numprocesses", " ".join(commands["tests"])
    )
    options = everything.parse_options(commands["steps"][1:])
    assert options.parts == ["steps", "lookups"] and options.systems == ["auto", "grpc", "log", "disk"]


def test_gpu_check_starts_no_stage_without_the_device(check_without):
    commands, text = check_without("the device")
    assert not commands and text.count("not run without the device") == 3


def test_the_server_meets_its_needs_without_grpcs_health_and_reflection_packages():
    """Stock PyTorch images lack both."""
    lacking = "import sys; sys.modules.update(grpc_health=None, grpc_reflection=None); "
    programs = {
        name: lacking + needs.programs("cpu")[name] for name in ("grpcio", "the server", "the device")
    }
    found = needs.find(programs | {"crash": "import os; os._exit(139)"}, gpu_check.environment("cpu"))
    assert found.missing == {"crash": "exit status 139"} and found.versions["grpcio"] == grpc.__version__


def test_gpu_check_skips_tests_that_need_a_missing_package_and_no_others(tmp_path):
    (tmp_path / "test_file.py").write_text("import not_installed.v1")
    (tmp_path / "test_each.py").write_text(
        "def test_skipped(): import not_installed\ndef test_failed(): import json.misspelt\ndef test_passed(): pass"
    )
    options = argparse.Namespace(tests=[str(tmp_path)])
    outcome = gpu_check.run_stage("tests", gpu_check.command("tests", options, ["pytest-xdist"]), "cpu", 150)
    assert "needs the module not_installed" in outcome.output
    assert "1 failed, 1 passed, 2 skipped" in outcome.output
