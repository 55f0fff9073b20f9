"""Builds the command for the wheel, which needs no MPI.

With RSRDMA_WHEEL_GLIBC, such as 2.17, cargo-zigbuild links it for that glibc. Otherwise the wheel is for this machine.
"""

import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Of what `rsrdma install` writes. The command carries the libraries inside it.
DATA = ["include/*", "share/rsrdma/*.supp", "share/man", "share/bash-completion", "share/fish", "share/zsh"]


def build_command(checkout: str, glibc: str) -> str:
    target = f"{platform.machine()}-unknown-linux-gnu.{glibc}"
    build = ["zigbuild", "--target", target] if glibc else ["build"]
    what = ["--package", "rsrdma-command", "--features", "engine", "--example", "rsrdma"]
    cargo = [os.environ.get("CARGO", "cargo"), *build, "--release", "--locked", *what]
    output = subprocess.check_output([*cargo, "--message-format", "json-render-diagnostics"], cwd=checkout)
    built = (json.loads(line).get("executable") for line in output.splitlines())
    return str(next(filter(None, built)))


class CommandHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        glibc = os.environ.get("RSRDMA_WHEEL_GLIBC", "")
        command = build_command(self.root, glibc)
        self.staging = tempfile.TemporaryDirectory()
        prefix = Path(self.staging.name)
        subprocess.check_call([command, "install", "--prefix", prefix], stdout=subprocess.DEVNULL)

        data = (path for pattern in DATA for path in prefix.glob(pattern))
        build_data["shared_data"] = {str(path): str(path.relative_to(prefix)) for path in data}
        build_data["shared_scripts"] = {command: "rsrdma"}
        system = f"manylinux_{glibc.replace('.', '_')}" if glibc else "linux"
        build_data["tag"] = f"py3-none-{system}_{platform.machine()}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
