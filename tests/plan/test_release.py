"""Two builds of recurro or of its tools never have one name, however they are installed."""

import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recurro
from recurro.plan import release as module

NAMES = "from recurro.plan.release import release, tools\nprint(release(), tools())\n"


def install(folder, generator="1", llvmlite="1", bytecode=False):
    """Makes a package with the real `release`, and a tool. A file has one size and date in all builds."""
    texts = {
        "recurro/__init__.py": "",
        "recurro/plan/__init__.py": "",
        "recurro/plan/release.py": Path(module.__file__).read_text(),
        "recurro/generator.py": f"x = {generator}",
        "llvmlite/__init__.py": "",
        "llvmlite/_version.py": f"x = {llvmlite}",
    }
    for name, text in texts.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (10**9, 10**9))
        if bytecode:
            py_compile.compile(path, f"{path}c", name)
            path.unlink()
    return folder


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder)


def names(place, script=NAMES, *flags):
    environment = os.environ | {"PYTHONPATH": str(place)}
    done = subprocess.run([sys.executable, "-B", *flags, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def own_names(place, script=NAMES):
    """Without site-packages."""
    return names(place, script, "-S")


@pytest.mark.parametrize("bytecode", [False, True])
def test_a_name_follows_the_contents_in_a_folder_and_in_a_zip(tmp_path, bytecode):
    builds = [{}, {"generator": "2"}, {"llvmlite": "2"}]
    folders = [install(tmp_path / str(n), **build, bytecode=bytecode) for n, build in enumerate(builds)]
    first, upgraded, retooled = in_folders = list(map(own_names, folders))
    assert [own_names(zipped(folder)) for folder in folders] == in_folders
    assert first[0] == retooled[0] != upgraded[0]
    assert first[1] == upgraded[1] != retooled[1]


@pytest.mark.parametrize("upgrade", ["shutil.copytree(new, old, dirs_exist_ok=True)", "swap()"])
def test_a_process_that_is_upgraded_as_it_runs_takes_neither_builds_name(tmp_path, upgrade):
    old, new = install(tmp_path / "old"), install(tmp_path / "new", "2", "2")
    taken = {*own_names(old), *own_names(new)}
    script = f"""import os, shutil, recurro.plan.release
old, new = {str(old)!r}, {str(new)!r}
swap = lambda: (os.rename(old, old + "er"), os.rename(new, old))
{upgrade}
{NAMES}"""
    assert not taken & set(own_names(old, script))


@pytest.mark.parametrize("then", ["import recurro.generator", "recurro.plan.release.look_again()"])
def test_a_later_upgrade_is_seen_after_an_import_and_before_saving(tmp_path, then):
    old, new = install(tmp_path / "old"), install(tmp_path / "new", "2", "2")
    upgrade = f"shutil.copytree({str(new)!r}, {str(old)!r}, dirs_exist_ok=True)"
    found = own_names(old, f"import shutil, recurro\n{NAMES}{upgrade}\n{then}\n{NAMES}")
    assert len(set(found)) == 4


def test_the_whole_package_works_from_a_zip_with_its_cuda_headers(tmp_path):
    pytest.importorskip("cuda.bindings")
    package = Path(recurro.__file__).parent
    shutil.copytree(package, tmp_path / "lib/recurro", ignore=shutil.ignore_patterns("__pycache__"))
    script = """import recurro.ops.composites
from recurro.plan.release import release
from recurro.runtime.cuda import nvrtc
cubin = nvrtc.compile_cubin('#include <gather.cuh>\\nextern "C" __global__ void empty() {}', 90)
print(release(), ".zip" in nvrtc.__file__, cubin[1:4].decode())
"""
    assert names(zipped(tmp_path / "lib"), script) == [module.release().encode(), b"True", b"ELF"]
