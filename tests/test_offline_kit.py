"""`make offline-kit` and `tools/offline.py`, on made-up wheels and with no network."""

import json
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest

from tools import offline, offline_kit
from tools.offline import KitError

PYTHON = ".".join(platform.python_version_tuple()[:2])
HERE = {"python": PYTHON, "platform": f"{sys.platform}-{platform.machine()}"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kits are for Linux")


def write_wheels(folder, libraries):
    """Write a wheel for each, as "name version need need"."""
    Path(folder).mkdir(exist_ok=True)
    wheels = {}
    for name, version, *needs in map(str.split, libraries):
        stem = f"{name.replace('-', '_')}-{version}"
        wheels[name] = Path(folder, f"{stem}-py3-none-any.whl").absolute()
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {need}" for need in needs]
        with ZipFile(wheels[name], "w") as wheel:
            wheel.writestr(f"{name}.py", f"version = {version!r}")
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return wheels


def pack_installed(name):
    """Pack a real library of this environment, which the script imports from its wheel."""
    installed = metadata.distribution(name)
    file = Path(f"{name}-{installed.version}-py3-none-any.whl")
    with ZipFile(file, "w") as wheel:
        for path in installed.files:
            if path.parts[0] != ".." and path.suffix != ".pyc":
                wheel.write(path.locate(), str(path))
    return file


def choose(needs, kit, image):
    paths = map(str, write_wheels("image", image).values())
    installed = {each.name: each for each in metadata.distributions(path=list(paths))}
    chosen = offline.choose_wheels(needs, write_wheels("kit", kit), installed)
    return [wheel.name.split("-")[0] for wheel in chosen]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ([], ["hub", "kernels", "models"]),
        (["models 5.17 hub<2", "hub 1"], []),
        (["models 5.17.0.dev0 hub<2", "hub 1"], []),
        (["models 5.17 hub<2 absent;extra=='x'", "hub 1"], []),
        (["models 4 hub<2", "hub 1"], ["hub", "kernels", "models"]),
        (["models 4", "hub 2.1"], ["kernels", "models"]),
    ],
)
def test_only_what_the_image_lacks_is_taken_from_the_kit(image, expected):
    kit = ["models 5.27 hub>=2 kernels", "hub 2.8", "kernels 1"]
    assert choose(["models>=5.17"], kit, image) == expected


def test_a_library_of_the_image_gives_way_if_it_cannot_use_what_another_needs(capsys):
    kit = ["models 5.27 hub>=2", "data 5 hub>=2", "hub 2.8"]
    chosen = choose(["models", "data"], kit, ["models 5.17 hub<2", "hub 1"])
    assert chosen == ["data", "hub", "models"] and capsys.readouterr().err == ""


def test_an_image_with_an_old_torch_is_refused_unless_that_is_waived(monkeypatch):
    arguments = ["torch>=2.11,<3", "pyarrow", "data"], ["data 5"], ["torch 2.8"]
    monkeypatch.delenv("ONETRUNK_ALLOW_UNSUPPORTED", raising=False)
    with pytest.raises(KitError, match=r"torch>=2.11,<3, but 2.8 is.*pyarrow, but it is not"):
        choose(*arguments)
    monkeypatch.setenv("ONETRUNK_ALLOW_UNSUPPORTED", "1")
    assert choose(*arguments) == ["data"]


def test_what_only_a_library_lacks_is_a_warning(capsys):
    assert choose(["data", "torch"], ["data 5 pandas"], ["torch 2.11 triton"]) == ["data"]
    warning = "offline: warning: data needs pandas, but it is not installed.\n"
    assert capsys.readouterr().err == warning


def test_a_kit_that_is_absent_foreign_or_cut_short_is_refused():
    kit, wheels = Path("kit"), list(write_wheels("made", ["data 5"]).values())
    with pytest.raises(KitError, match=f"there is no kit.*PYTHON_VERSION={PYTHON}"):
        offline.list_wheels(kit)
    offline_kit.replace_kit(kit, wheels, HERE | {"python": "3.99"})
    with pytest.raises(KitError, match=rf"is for Python 3\.99.*PYTHON_VERSION={PYTHON}"):
        offline.list_wheels(kit)
    offline_kit.replace_kit(kit, wheels, HERE)
    offline.list_wheels(kit)["data"].write_bytes(b"PK")
    with pytest.raises(KitError, match=r"data-5.* is missing or cut short"):
        offline.list_wheels(kit)


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ONETRUNK_CACHE", "file")
    with pytest.raises(KitError, match="Set ONETRUNK_CACHE to a folder"):
        offline.install_wheels([], Path("pip.whl"))


@pytest.mark.full
def test_the_script_installs_once_and_runs_on_a_python_with_no_pip():
    Path("tools").mkdir()
    shutil.copy(offline.__file__, "tools")
    Path("pyproject.toml").write_text('[project]\ndependencies = ["data>=5", "models"]')
    image = write_wheels("image", ["data 4", "models 1"])
    wheels = [*write_wheels("made", ["data 5", "models 2"]).values()]
    wheels += map(pack_installed, ["pip", "packaging"])
    offline_kit.replace_kit(Path("offline-kit"), wheels, HERE)
    program = "import data, models; print(data.version, models.version); raise SystemExit(7)"
    command = [sys.executable, "-S", "tools/offline.py", "python", "-c", program]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, image.values()))}
    for is_first in (True, False):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (7, "5 1\n"), done.stderr
        assert ("installing data 5 into" in done.stderr) == is_first


def test_the_kit_has_the_tested_versions_and_nothing_of_torch(monkeypatch):
    index = ["models 1 torch hub", "hub 1", "hub 2", "pip 1", "torch 2 triton", "triton 1"]
    write_wheels("index", [*index, "rouge-score 1"])
    pins = ["hub==1", "torch==2", "numpy==2", "pyarrow==1", "pandas==1"]
    Path("requirements.txt").write_text("\n".join(pins))
    Path("pyproject.toml").write_text('[project]\ndependencies = ["models", "numpy"]')
    for module in (offline, offline_kit):
        monkeypatch.setattr(module, "ROOT", Path.cwd())
    monkeypatch.setattr(offline_kit, "KIT", Path("kit"))
    write_wheels("kit", ["stale 1"])
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(Path("index").absolute()))
    offline_kit.main(["3.12.3"])
    manifest = json.loads(Path("kit/kit.json").read_text())
    expected = [f"{stem}-1-py3-none-any.whl" for stem in ("hub", "models", "pip", "rouge_score")]
    assert list(manifest["wheels"]) == sorted(w.name for w in Path("kit").glob("*.whl")) == expected
    assert (manifest["python"], manifest["platform"]) == ("3.12", "linux-x86_64")


@pytest.mark.parametrize(
    ("python", "words"), [("312", "'312' is not a version"), ("3.10", "needs Python 3.11")]
)
def test_a_wrong_version_of_python_is_refused(python, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        offline_kit.main([python])
    assert words in capsys.readouterr().err
