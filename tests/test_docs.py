import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from operands import HAS_GPU

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path):
    if "import triton" in code:
        pytest.importorskip("triton")
    example = tmp_path / "example.py"
    example.write_text(code, "utf-8")
    if "TRITON_INTERPRET" in code and not HAS_GPU:  # Triton reads it as it is imported.
        paths = os.pathsep.join(sys.path)
        settings = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
        subprocess.run([sys.executable, example], env=settings, check=True)
    else:
        runpy.run_path(str(example))
