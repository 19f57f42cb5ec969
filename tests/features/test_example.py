import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_example_learns_from_string_bags_without_torch_or_arrow(server):
    script = (
        "import runpy, sys; sys.modules.update(torch=None, pyarrow=None, scipy=None); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", script, ROOT / "examples/string_bags.py", "--address", server.address]
    output = subprocess.check_output(command, cwd=ROOT / "examples", text=True, timeout=120)
    before, after = map(float, re.findall(r"accuracy ([\d.]+)", output))
    assert before < 0.6 and after > 0.9
