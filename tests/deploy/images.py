"""Builds deploy/Dockerfile and a training image with buildah, on a base that needs no registry of images."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from tests.support.rigs import JOBS, ROOT, need, unavailable, unshare

CACHE = ROOT / ".deploy-cache"
STALLWATCH, TRAINING, BASE = "localhost/stallwatch:test", "localhost/training:test", "localhost/base:test"
NATS = "localhost/nats:test"
TORCH_FOLDER = "/torch"  # where a container of the training image must mount this Python's packages

# Debian 12 has the Python of the Dockerfile's own base.
_SUITE, _PYTHON = "bookworm", (3, 11)
_PACKAGES = "ca-certificates,libstdc++6,passwd,python-is-python3,python3-venv"
_TRAINING = f"""FROM {BASE}
COPY train.py saving.py rig.py /
RUN echo {TORCH_FOLDER} > /usr/lib/python3/dist-packages/torch.pth \\
 && printf '#!/bin/sh\\nexec python -m torch.distributed.run "$@"\\n' > /usr/bin/torchrun \\
 && chmod +x /usr/bin/torchrun && useradd --uid 1000 --create-home trainer
USER 1000:1000
CMD ["sleep", "infinity"]
"""
_NATS = f"FROM {BASE}\nCOPY nats-server /usr/bin/\n"


class Images:
    """A store of images in `folder`. Nothing that it runs has a network, or leaves a mount behind."""

    def __init__(self, folder):
        if os.geteuid():
            unavailable("building an image needs root")
        if sys.version_info[:2] != _PYTHON:
            unavailable("the image borrows this Python's wheels and torch, so this must be Python 3.11")
        self.folder = folder
        store = ["--storage-driver=overlay", f"--root={folder}/store", f"--runroot={folder}/run"]
        # Whatever its flags say, buildah keeps a cache in /var/lib.
        private = ["sh", "-c", 'mount -t tmpfs none /var/lib && exec "$@"', "sh"]
        self._buildah = [*unshare("--mount", "--net"), *private, need("buildah"), *store]
        self._add_base()
        self._build(STALLWATCH, ROOT, f"--build-arg=BASE={BASE}", f"--volume={_wheels()}:/wheels:ro")

    def buildah(self, *arguments):
        return _output(*self._buildah, *arguments)

    def run(self, *command):
        """Return what a command prints in a new container of Stallwatch's image, as the image's user."""
        container = self.buildah("from", "--pull-never", STALLWATCH).strip()
        return self.buildah("run", "--isolation=chroot", container, "--", *command)

    @cached_property
    def archives(self):
        """The images of Stallwatch, the training and NATS, as files that containerd can import."""
        self._build_with(TRAINING, _TRAINING, ROOT / "examples/train.py", JOBS / "saving.py", JOBS / "rig.py")
        self._build_with(NATS, _NATS, need("nats-server"))
        paths = {name: self.folder / f"{number}.tar" for number, name in enumerate((STALLWATCH, TRAINING, NATS))}
        for name, path in paths.items():
            self.buildah("push", name, f"docker-archive:{path}:{name}")
        return list(paths.values())

    def _build_with(self, name, dockerfile, *files):
        context = Path(tempfile.mkdtemp(dir=self.folder))
        for file in files:
            shutil.copy(file, context)
        (context / "deploy").mkdir()
        (context / "deploy/Dockerfile").write_text(dockerfile)
        (context / "deploy/Dockerfile.dockerignore").touch()
        self._build(name, context)

    def _add_base(self):
        container = self.buildah("from", "scratch").strip()
        self.buildah("add", container, _debian(), "/")
        variables = ("PATH=/usr/sbin:/usr/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
        self.buildah("config", *(f"--env={variable}" for variable in variables), container)
        self.buildah("commit", "--rm", container, BASE)

    def _build(self, name, context, *flags):
        file = context / "deploy/Dockerfile"
        files = (f"--file={file}", f"--ignorefile={file}.dockerignore")
        self.buildah("build", "--isolation=chroot", "--pull-never", *files, *flags, f"--tag={name}", context)


def _output(*command):
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def _cached(name, inputs, command):
    """Return the file or folder that `command(PATH)` writes. It runs again only when `inputs` change."""
    path = CACHE / f"{hashlib.sha256(inputs.encode()).hexdigest()[:12]}-{name}"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as drafts:
            done = subprocess.run(command(draft := Path(drafts, name)), capture_output=True, text=True)
            if done.returncode:
                unavailable(f"cannot fetch the image's {name}: {done.stderr[-1500:]}")
            for stale in CACHE.glob(f"*-{name}"):
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            draft.rename(path)
    return path


def _debian():
    def command(path):
        flags = ("--mode=root", "--variant=essential", f"--include={_PACKAGES}")
        # A mirror's index may be past its date. Its signature is still checked.
        old_index = '--aptopt=Acquire::Check-Valid-Until "false"'
        return [*unshare("--mount"), need("mmdebstrap"), *flags, old_index, _SUITE, path]

    return _cached("debian.tar", _SUITE + _PACKAGES, command)


def _wheels():
    """Return a folder with all that the Dockerfile's `pip install` fetches."""
    import tomllib  # Python 3.10 lacks it, and must still collect these tests

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["build-system"]["requires"] + project["project"]["dependencies"]
    for extra in re.search(r'"\.\[(.*)\]"', (ROOT / "deploy/Dockerfile").read_text())[1].split(","):
        wanted += project["project"]["optional-dependencies"][extra]
    return _cached("wheels", " ".join(wanted), lambda path: [sys.executable, "-m", "pip", "wheel", "-w", path, *wanted])
