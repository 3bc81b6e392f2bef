"""Every example runs from a copy of its folder, and prints what it promises."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
NUMBER = r"([-\d.e]+)"

# A pattern in the output, and the bounds of the number in it.
PROMISES = {
    "calibration": (f"capacity +{NUMBER}", 148, 152),
    "cnn_digits": (f"accuracy: {NUMBER}%", 97, 100),
    "complex_gradient": (f"largest error {NUMBER}", 0, 1e-6),
    "data_parallel": (f"with fit: {NUMBER}", 0, 1e-3),
    "design": (f"gain: {NUMBER}%", 20, 23),
    "digits": (f"accuracy: {NUMBER}%", 95, 100),
    "dosing": (f"clearance +{NUMBER}", 3.95, 4.05),
    "export_model": (f"largest difference: {NUMBER}", 0, 1e-10),
    "finetune_gpt2": (rf"loss {NUMBER}(?![\s\S]*loss \d)", 0, 3),
    "flat_jacobian": (f"80\\. +0\\. +{NUMBER}", 22.1807097, 22.1807099),
    "least_squares": (f"sum of squares {NUMBER}", 5642.708, 5642.709),
    "lynx_hare": (rf"error 14\.16\n.*\nwith a network: mean squared error {NUMBER},", 0, 14),
    "lynx_hare_posterior": (rf"rates\[0\] +{NUMBER}[\s\S]*divergences: 0", 0.5, 0.6),
    "neural_ode": (f"best loss {NUMBER},.*\n366 rows", 0, 5),
    "pinn": (f"exact solution: {NUMBER}", 0, 5e-3),
    "poisson": (f"error of log k: {NUMBER}%", 0, 10),
    "population": (rf"20 years, with 1 compilation[\s\S]*8000 years; largest error {NUMBER}%", 0, 2),
    "reaction_diffusion": (f"diffusion {NUMBER}", 0.098, 0.102),
    "solar_array": (f"azimuth +{NUMBER}", 204.5, 205.5),
    "sparse_gradient": (rf"corner\(A @ B\) += {NUMBER},", 89, 89),
    "transformer": (f"without a mistake: {NUMBER}%", 90, 100),
    "variable_loop": (f"k = 10: value {NUMBER},", 2.7956396007, 2.7956396007),
}
SLOW = ["dosing", "lynx_hare_posterior", "transformer"]
MARKS = {"finetune_gpt2": pytest.mark.download, **dict.fromkeys(SLOW, pytest.mark.slow)}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "command",
    [pytest.param(path.stem, marks=MARKS.get(path.stem, ())) for path in sorted(EXAMPLES.glob("*.py"))]
    + [pytest.param(f"{name} --gpu", marks=pytest.mark.gpu) for name in ("complex_gradient", "neural_ode")],
)
def test_example(command, tmp_path):
    name, *options = command.split()
    if name == "solar_array":
        pytest.importorskip("pvlib")
    if options and not pytest.importorskip("cupy", reason="CuPy is not installed").is_available():
        pytest.skip("CuPy finds no CUDA device")
    script = shutil.copytree(EXAMPLES, tmp_path / "copied") / f"{name}.py"
    run = subprocess.run([sys.executable, script, *options], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    pattern, low, high = PROMISES[name]
    assert low <= float(re.search(pattern, run.stdout)[1]) <= high
