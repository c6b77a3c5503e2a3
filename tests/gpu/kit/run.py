"""Installs the GPU kit into its own folder, with no network, and runs `make test-gpu`. Other arguments go to pytest.

Start it with the Python that has torch. That Python runs the jobs, and nothing is installed into it.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_KIT = Path(__file__).absolute().parent
_VENV = _KIT / ".venv"
_PYTHON = _VENV / "bin" / "python"
_INSTALLED = ".venv/.tools"  # the Makefile's sign that the tools are there
_NEEDED = ("torch", "numpy", "pyarrow", "scipy", "pip")


def _check_machine() -> None:
    if not (_KIT / "wheels").is_dir():
        sys.exit("There are no wheels beside this file. Run the copy at the top of the archive of `make gpu-kit`.")
    found = f"Python {sysconfig.get_python_version()} on {sysconfig.get_platform()}"
    if found != "Python 3.12 on linux-x86_64":
        sys.exit(f"The kit's wheels are for Python 3.12 on linux-x86_64, and this is {found}.")
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Start the kit with the Python that has torch.")


def _install() -> None:
    venv.create(_VENV, clear=True, symlinks=True)
    # `--system-site-packages` would not do: if this Python is a venv, that shows only the packages of its base.
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in borrowed)
    (_VENV / "lib/python3.12/site-packages/borrowed.pth").write_text(lines)
    offline = ["--isolated", "--no-index", "--find-links=wheels", "--no-cache-dir", "--disable-pip-version-check"]
    wanted = ["--editable", ".", "pytest>=8", "pytest-timeout>=2.3"]
    _must([_PYTHON, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *offline, *wanted], "install the kit")
    (_KIT / _INSTALLED).touch()


def _must(command: list[str | Path], purpose: str) -> None:
    if subprocess.run(command, cwd=_KIT).returncode:
        sys.exit(f"Cannot {purpose}; the reason is above.")


def _bytecode_cache() -> dict[str, str]:
    """Return the variable that keeps compiled modules in the kit, if torch has none. Every job would compile it."""
    torch = importlib.util.find_spec("torch")
    is_compiled = torch and torch.cached and Path(torch.cached).exists()
    return {} if is_compiled else {"PYTHONPYCACHEPREFIX": str(_VENV / "bytecode")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--stand-in", action="store_true", help="try the kit on the CUDA stand-in, which needs g++")
    options, for_pytest = parser.parse_known_args()
    _check_machine()
    if not (_KIT / _INSTALLED).exists():
        _install()
    environment = os.environ | _bytecode_cache() | {"TEST_CUDA_PYTHON": sys.executable, "PYTHONUNBUFFERED": "1"}
    if options.stand_in:
        _must([_KIT / "tests/cudasim/build", sys.executable], "build the stand-in")
        environment = {"CUDASIM_GPUS": "1"} | environment | {"TEST_GPU_STAND_IN": "1"}
    arguments = [f"--report={options.report.absolute()}", *for_pytest]
    if shutil.which("make"):
        quoted = shlex.join(arguments).replace("$", "$$")
        command = ["make", f"--assume-old={_INSTALLED}", "test-gpu", "VENV=.venv", f"GPU_ARGS={quoted}"]
    else:
        print("make is not installed, so the command of `make test-gpu` is run directly.", flush=True)
        command = [str(_PYTHON), "-m", "tests.gpu", *arguments]
    os.chdir(_KIT)
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main()
