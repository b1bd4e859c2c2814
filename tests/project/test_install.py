import shutil
import subprocess

import pytest
from helpers import CHECKOUT, SHORT, flags, python, rows

from dopamine_lm.config.statements import shipped_configs


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_with_its_shipped_configs_from_any_directory(tmp_path, source):
    project = tmp_path / "project"
    site = tmp_path / "site"
    shutil.copytree(CHECKOUT, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests"))
    shutil.rmtree(project / "runs", ignore_errors=True)
    if source == "wheel":
        assert python("-m", "pip", "wheel", "--no-deps", project, "-w", tmp_path).returncode == 0
        requirement = next(tmp_path.glob("*.whl"))
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "All"],
        ):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    assert python("-m", "pip", "install", "--no-deps", "--target", site, requirement).returncode == 0
    shutil.rmtree(project)

    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "dopamine_lm", "dopamine_lm"]
    configs = site / "dopamine_lm/gin_configs"
    assert sorted(path.relative_to(configs).as_posix() for path in configs.rglob("*.gin")) == shipped_configs()
    arguments = ["train", "--base_dir=run", "--gin_files=classic/dqn.gin", *flags(SHORT)]
    result = python("-v", site / "bin/dopamine-lm", *arguments, cwd=tmp_path, PYTHONPATH=str(site))
    assert result.returncode == 0 and str(site / "dopamine_lm/core/runner.py") in result.stderr
    assert rows(tmp_path / "run")[-1]["updates"] > 0
    arguments = ["plot", "run", "baselines/cartpole/dqn", "baselines/roadrunner", "--output=figure.png"]
    result = python(site / "bin/dopamine-lm", *arguments, cwd=tmp_path, PYTHONPATH=str(site))
    assert "CartPole-v1,dqn (baseline),eval_return,5," in result.stdout, result.stderr
