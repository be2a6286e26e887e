"""A wheel and a git URL each install outside the checkout, and run the README's first example.

Nothing is downloaded: the package goes into a folder of its own, beside links to this
environment's copies of the dependencies that it declares.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd, **variables):
    # Inside a git hook, these would point git at the developer's own repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a clone would hold once the working tree is committed."""
    folder = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "--all"], [*author, "commit", "--message", "Test"]):
        run("git", *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


def wheel(clone, folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, clone, cwd=folder)
    (built,) = folder.glob("kerastorch-*-py3-none-any.whl")
    return built


def git_url(clone, folder):
    return f"git+{clone.as_uri()}"


def package_files(root):
    files = (file for file in (root / "kerastorch").rglob("*") if file.is_file())
    return {
        file.relative_to(root)
        for file in files
        if file.suffix != ".pyc" and not file.name.startswith(".")
    }


def link_dependencies(distribution, site, linked):
    for needed in map(Requirement, distribution.requires or ()):
        if needed.name in linked or (needed.marker and not needed.marker.evaluate({"extra": ""})):
            continue
        linked.add(needed.name)
        found = metadata.distribution(needed.name)
        for name in {file.parts[0] for file in found.files}:
            if not (site / name).exists():
                (site / name).symlink_to(found.locate_file(name))
        link_dependencies(found, site, linked)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs_the_first_example(source, clone, tmp_path):
    site = tmp_path / "site"
    install = ["install", *OFFLINE, "--target", site, source(clone, tmp_path)]
    run(sys.executable, "-m", "pip", *install, cwd=tmp_path)
    (information,) = site.glob("kerastorch-*.dist-info")
    assert {entry.name for entry in site.iterdir()} == {"kerastorch", information.name}
    assert package_files(site) == package_files(ROOT)

    readme = (ROOT / "README.md").read_text("utf-8")
    example = re.search(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)[1]
    link_dependencies(metadata.Distribution.at(information), site, set())
    # With -S, Python sees neither the checkout nor a package that is installed only for the tests.
    script = f"{example}\nimport kerastorch\nprint(kerastorch.__file__)"
    printed = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH=str(site))
    assert "loss" in printed
    assert printed.splitlines()[-1] == str(site / "kerastorch" / "__init__.py")
