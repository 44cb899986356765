"""A Python that has Temporal's other agent plugins, whose pins clash with the project's own.

It sees this environment's packages too, so that pip installs only those that differ.
"""

import hashlib
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def python_with_plugins():
    name = hashlib.sha256(f"{Path(sys.prefix).resolve()}{REQUIREMENTS.read_text()}".encode())
    home = user_cache_path("stepstore-tests", ensure_exists=True) / name.hexdigest()[:12]
    python, ready = home / "bin/python", home / "ready"
    with FileLock(f"{home}.lock"):
        if not ready.exists():
            venv.create(home, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
            (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
            pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*pip, "--requirement", REQUIREMENTS], check=True)
            ready.touch()
    return python


if __name__ == "__main__":
    print(python_with_plugins())
