"""Test and measure embedshard on a GPU, within eight minutes: `python -m benchmarks.gpu_check`.

It needs no install of embedshard and no network. It first names the packages that are missing, and then runs what it
can without them. A stage that cannot run, fails or runs out of time does not stop the later ones, and makes the exit
status 1. The report for the docs comes last.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks import needs
from benchmarks.report import hardware, markdown

ROOT = Path(__file__).resolve().parents[1]
TESTS = [
    "tests/kernels",
    "tests/store",
    "tests/client",
    "tests/rpc",
    "tests/torch",
    "tests/checkpoints/test_restore.py",
    "tests/wire/test_full_shard.py",
    "tests/durability/test_server.py",
]
# Seconds for each stage; what one leaves unused, the next may use.
LIMITS = {"tests": 200, "kernels": 90, "steps": 160}

# What each stage cannot run without, beside `needs.SERVER`. `command` leaves out the parts that need more.
_REQUIRED = {"tests": ["pytest"], "kernels": ["torch"], "steps": []}
_MAX_TEST_WORKERS = 8  # each starts shards of its own
_GRACE = 5  # seconds from Ctrl-C, which has pytest print its failures so far, to SIGKILL


@dataclass(frozen=True)
class Outcome:
    stage: str
    failure: str | None
    seconds: float
    output: str


def command(stage: str, options: argparse.Namespace, missing: Collection[str]) -> list[str]:
    if stage == "tests":
        workers = min(len(os.sched_getaffinity(0)), _MAX_TEST_WORKERS)
        parallel = [] if "pytest-xdist" in missing else [f"--numprocesses={workers}"]
        tests = [
            path for path in options.tests if not ("torch" in missing and path.startswith("tests/torch"))
        ]
        return ["pytest", "-q", "--tb=short", "-rfEs", "-p", "benchmarks.skip_missing", *parallel, *tests]
    common = ["--devices", options.devices, *(["--quick"] if options.quick else [])]
    if stage == "kernels":
        return ["benchmarks.kernels", *common]
    parts = ["steps", "lookups", *([] if "typer" in missing or "rich" in missing else ["start"])]
    systems = [
        "auto",
        "grpc",
        "log",
        "disk",
        *([] if "torch" in missing else ["torch", "rpc-tcp", "rpc-shm"]),
    ]
    return ["benchmarks", "--parts", *parts, "--rounds=2", "--systems", *systems, *common]


def environment(devices: str) -> dict[str, str]:
    """For child processes, which take embedshard from this checkout."""
    path = [str(ROOT / "client"), str(ROOT / "server"), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PYTHONUNBUFFERED": "1",
        "EMBEDSHARD_TEST_DEVICES": devices,
    }


def run_stage(stage: str, arguments: list[str], devices: str, limit: float) -> Outcome:
    """Run `python -m` with the arguments, and leave none of its processes behind."""
    print(f"== {stage}, for at most {limit:.0f} s: python -m {shlex.join(arguments)}", flush=True)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment(devices),
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        )
        try:
            status = process.wait(limit)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = "out of time"
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_GRACE)
        output.seek(0)
        return Outcome(stage, failure, time.monotonic() - start, output.read().strip())


def report(devices: str, found: needs.Found, outcomes: list[Outcome]) -> str:
    rows, sections = [], []
    for outcome in outcomes:
        result = f"FAILED: {outcome.failure}" if outcome.failure else "passed"
        rows.append([outcome.stage, result, f"{outcome.seconds:.0f}"])
        body = outcome.output.rpartition("\n")[2] if outcome.stage == "tests" else outcome.output
        if body:
            sections.append(f"### {outcome.stage.capitalize()}\n\n{body}")
    title = f"## `{devices}` on {hardware(devices)}"
    return "\n\n".join([title, str(found), markdown(["stage", "result", "seconds"], rows), *sections]) + "\n"


def stages(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(LIMITS):
        raise argparse.ArgumentTypeError(f"{text!r} does not name stages; choose from {','.join(LIMITS)}")
    return [name for name in LIMITS if name in names]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--devices", default="cuda:0", help="cuda:0 (the default), another GPU, or cpu")
    add("--only", type=stages, default=list(LIMITS), metavar="STAGES", help=f"some of {','.join(LIMITS)}")
    add("--tests", nargs="+", default=TESTS, metavar="PATH", help=f"default: {' '.join(TESTS)}")
    add(
        "--needs", action="store_true", help="only say what is missing; the status is 1 if a stage cannot run"
    )
    add("--quick", action="store_true", help="run the benchmarks at tiny sizes")
    add(
        "--out",
        type=argparse.FileType("w", encoding="utf-8"),
        metavar="FILE",
        help="also write the report here",
    )
    options = parser.parse_args()
    found = needs.find(needs.programs(options.devices), environment(options.devices))
    print(found, flush=True)
    lacking = {
        stage: [need for need in (*needs.SERVER, *_REQUIRED[stage]) if need in found.missing]
        for stage in options.only
    }
    if options.needs:
        sys.exit(any(lacking.values()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage ends too

    outcomes, deadline = [], time.monotonic()
    try:
        for stage in options.only:
            deadline += LIMITS[stage]
            if lacking[stage]:
                outcomes.append(Outcome(stage, f"not run without {', '.join(lacking[stage])}", 0, ""))
                continue
            arguments = command(stage, options, found.missing)
            outcome = run_stage(stage, arguments, options.devices, deadline - time.monotonic())
            outcomes.append(outcome)
            if stage == "tests":
                print(outcome.output, flush=True)
    except KeyboardInterrupt:
        outcomes.append(Outcome(stage, "interrupted", 0, ""))
    text = report(options.devices, found, outcomes)
    print(f"\n{text}", end="", flush=True)
    if options.out:
        with options.out:
            options.out.write(text)
    sys.exit(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    main()
