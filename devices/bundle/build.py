"""Build an offline bundle: wheels, a model, checksums and an installer. Run it where bt-edge is installed."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bt_runtime import BtError
from bt_runtime.cli import new_parser, run_command
from bt_runtime.model import load_model
from bt_runtime.support import atomic_write

_DEVICES = Path(__file__).resolve().parents[1]
_EXTRAS = ("serve", "openvino", "tensorrt-rtx", "jetson", "cluster")
_OWN_MODEL = "Environment=BT_SERVE_MODEL=/opt/bt-edge/model.onnx"  # or the service would run the default one
_NEWEST_GLIBC = 35  # 2.35, as in Ubuntu 22.04 and JetPack 6


def main() -> int:
    example = "python devices/bundle/build.py --arch aarch64 --python 3.10 --extras serve"
    parser = new_parser("build.py", __doc__, example)
    parser.add_argument("--arch", choices=("x86_64", "aarch64"), default="x86_64")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), metavar="3.N", help="the device's")
    parser.add_argument("--extras", nargs="+", default=[], choices=_EXTRAS)
    parser.add_argument("--model", metavar="FILE|NAME", help="default: the default model")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bt-edge-ARCH.tar")
    parser.set_defaults(run=_build)
    return run_command(parser, None)


def _build(options: argparse.Namespace) -> int:
    is_jetson = "jetson" in options.extras
    model = load_model(options.model, "tensorrt" if is_jetson else "auto")
    if model.info.self_test is None:
        raise BtError(f"{options.model} holds no stored answers, which the installer checks; export it again")
    output = options.output or Path(f"bt-edge-{options.arch}.tar")
    with tempfile.TemporaryDirectory() as scratch, atomic_write(output) as stream:
        folder = Path(scratch, "bt-edge")
        _collect_wheels(folder / "wheels", options)
        (folder / "model.onnx").write_bytes(model.data)
        (folder / "target").write_text(f"{options.python} {options.arch}{' jetson' * is_jetson}\n")
        shutil.copytree(_DEVICES / "profiles", folder / "profiles")
        for name in ("bundle/install.sh", "systemd/bt-serve.service", "systemd/gpu.conf"):
            shutil.copy(_DEVICES / name, folder)
        if options.model:
            unit = folder / "bt-serve.service"
            unit.write_text(unit.read_text().replace("[Service]\n", f"[Service]\n{_OWN_MODEL}\n"))
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        sums = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder)}\n" for path in files)
        (folder / "SHA256SUMS").write_text("".join(sums))
        with tarfile.open(fileobj=stream, mode="w") as archive:
            archive.add(folder, folder.name)
    print(f"wrote {output}; on the device: tar -xf {output.name} && sh bt-edge/install.sh")
    return 0


def _collect_wheels(folder: Path, options: argparse.Namespace) -> None:
    """pip judges conditions such as `python_version < '3.11'` by this machine, so we ask for what it leaves out."""
    _pip("wheel", "--no-deps", "--wheel-dir", folder, _DEVICES.parent)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _NEWEST_GLIBC + 1))]
    target = ["--python-version", options.python, *(f"--platform={tag}_{options.arch}" for tag in tags)]
    wanted = ["pip", f"{next(folder.iterdir())}[{','.join(options.extras)}]".removesuffix("[]")]
    while True:
        _pip("download", "--only-binary=:all:", "--dest", folder, *target, *wanted)
        if not (missing := sorted(set(_missing(folder, options)) - set(wanted))):
            return
        wanted += missing


def _missing(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    device = {
        "python_version": options.python,
        "python_full_version": f"{options.python}.0",
        "platform_machine": options.arch,
    }
    device |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    wheels = {canonicalize_name(path.name.partition("-")[0]): path for path in folder.iterdir()}
    for name, path in wheels.items():
        info = next(one for one in zipfile.Path(path).iterdir() if one.name.endswith(".dist-info"))
        extras = ["", *options.extras] if name == "bt-edge" else [""]
        for need in map(Requirement, PathDistribution(info).requires or ()):
            applies = need.marker and any(need.marker.evaluate(device | {"extra": extra}) for extra in extras)
            if applies and canonicalize_name(need.name) not in wheels:
                yield f"{need.name}{need.specifier}"


def _pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
        raise BtError(f"pip {arguments[0]} failed; its message is above")


if __name__ == "__main__":
    sys.exit(main())
