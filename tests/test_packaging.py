"""What is installed from a wheel is whole."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.full
@pytest.mark.hub
def test_the_wheel_runs_its_recipe_from_another_folder():
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", ROOT]
    subprocess.run(install, check=True)
    flags = "--run.steps 1 --method.rollouts 16 --generation.max_new_tokens 2 --run.dir out"
    environment = {**os.environ, "PYTHONPATH": "site"}
    command = ["site/bin/onetrunk", "train", "sentiment", *flags.split()]
    subprocess.run(command, check=True, env=environment)
    assert str(Path("site/onetrunk/recipes/data").resolve()) in Path("out/config.yaml").read_text()
