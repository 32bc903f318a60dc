"""Libraries outside their ranges are named before they are imported."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from onetrunk import UsageError
from onetrunk.core import versions

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.delenv(versions.WAIVER, raising=False)
    for cached in (versions.require_supported_versions, versions._read_requirements):
        cached.cache_clear()
    yield
    versions._read_requirements.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    def install(changes):
        real = versions.installed_version
        monkeypatch.setattr(versions, "installed_version", lambda n: changes.get(n, real(n)))

    return install


def distribution(name, version, *lines):
    folder = Path("site", f"{name}-{version}.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("\n".join([f"Name: {name}", f"Version: {version}", *lines]))
    return folder.parent.absolute()


def test_this_environment_passes_without_importing_a_library():
    program = (
        "import sys, onetrunk.core.versions as v; v.require_supported_versions();"
        "print(sorted({'torch', 'transformers', 'numpy', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_ranges_are_the_declared_ones():
    found = [Requirement(library.name + library.range) for library in versions.libraries()]
    assert found == [Requirement(line) for line in PROJECT["dependencies"]]
    assert {*versions.extras(), "dev"} == set(PROJECT["optional-dependencies"])


@pytest.mark.parametrize("version", ["4.40.2", "6.0.0", "6.0.0.dev0"])
def test_a_version_out_of_range_is_named_with_its_remedy(monkeypatch, version):
    monkeypatch.syspath_prepend(distribution("transformers", version))
    told = rf'transformers(>=5\S+<6), but {version} is installed. Run: pip install "transformers\1"'
    with pytest.raises(UsageError, match=told):
        versions.require_supported_versions()


def test_one_command_mends_every_library(pretend):
    pretend({"torch": "1.13.1", "peft": None})
    told = r'not installed; and torch.*pip install "peft>=\S+" "torch>=\S+"\n'
    with pytest.raises(UsageError, match=told):
        versions.require_supported_versions()


@pytest.mark.parametrize("version", ["2.11.0a0+nv26", "2.12.0.dev20260101+cu130", "unknown"])
def test_a_nightly_or_a_vendors_build_counts_as_its_release(version):
    assert versions.Library("torch", ">=2.11,<3", version).is_supported


def test_the_waiver_makes_it_one_warning(pretend, monkeypatch, caplog):
    pretend({"torch": "1.13.1"})
    with pytest.raises(UsageError, match=f"set {versions.WAIVER}=1"):
        versions.require_supported_versions()
    monkeypatch.setenv(versions.WAIVER, "1")
    versions.require_supported_versions()
    versions.require_supported_versions()
    assert caplog.text.count("1.13.1 is installed") == 1


def test_an_extra_counts_only_where_it_is_used(pretend):
    pretend({"deepspeed": "0.9.0"})
    versions.require_supported_versions()
    with pytest.raises(UsageError, match=r"^some.key needs deepspeed>=\S+, but 0.9.0 is installed"):
        versions.require_extra("some.key", "deepspeed")


def test_a_missing_extra_cannot_be_waived(pretend, monkeypatch):
    pretend({"uvicorn": None})
    monkeypatch.setenv(versions.WAIVER, "1")
    with pytest.raises(UsageError, match=r'not installed. Run: pip install "uvicorn>=\S+"$'):
        versions.require_extra("serve-reward", "server")


def test_full_mlflow_stands_for_the_skinny_one(pretend):
    pretend({"mlflow": "1.0", "mlflow-skinny": None})
    with pytest.raises(UsageError, match=r'1.0 is installed. Run: pip install "mlflow>='):
        versions.require_extra("trackers", "mlflow")


def test_outside_a_checkout_the_ranges_are_those_of_the_metadata(monkeypatch):
    Path("pyproject.toml").write_text('[project]\nname = "another"\ndependencies = ["x"]')
    monkeypatch.setattr(versions, "_PROJECT_FILE", Path("pyproject.toml"))
    declared = ["torch<9,>=1", "old; python_version < '3'", "fastapi>=0.1; extra == 'server'"]
    lines = [*(f"Requires-Dist: {line}" for line in declared), "Provides-Extra: server"]
    monkeypatch.syspath_prepend(distribution("onetrunk", "9", *lines))
    assert [(one.name, one.range) for one in versions.libraries()] == [("torch", ">=1,<9")]
    assert [one.name for one in versions.libraries("server")] == ["fastapi"]
