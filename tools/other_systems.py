"""Checks the other systems from x86-64 Linux, and installs what that takes under build/systems.

    python tools/other_systems.py windows [PYTEST ARGUMENT ...]
    python tools/other_systems.py macos

`windows` builds with setup.py under wine, and runs tests and Silero VAD there. `macos` compiles
and links every module for Apple silicon, which nothing here can run. Both need micromamba.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "systems"
PYTHON_VERSION = "3.12"
WINDOWS_TESTS = ("tests/dispatch", "tests/ort", "tests/tracing", "tests/foreign/test_pointers.py")
WINDOWS_TEST_PACKAGES = (
    *("pytest", "colorama", "onnxruntime", "cloudpickle", "cffi", "numba"),
    *("pandas", "tzdata", "psutil", "scipy", "joblib"),
)
#: These use `joblib.Parallel`, which by itself hangs on wine's pipes.
HANG_UNDER_WINE = ("test_a_scripts_ops_reach_a_worker", "test_pools_imported_earlier_keep_the_swap")
#: For code that nothing will run. Unoptimised, zig would add a sanitizer of its own accord.
UNOPTIMISED = ("-O0", "-fno-sanitize=all")
WINE_SETTINGS = {
    "WINEPREFIX": str(FOLDER / "wine"),
    "WINEDEBUG": "-all",
    # Wine's C library is incomplete, so Python's own is used. The rest would hang or abort.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,propsys,winedbg.exe=",
    "WINEPATH": f"Z:{FOLDER / 'bin'}",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def pip_install(target: Path, *arguments: str) -> None:
    """Does so once for the same arguments."""
    record = target / f".installed-{arguments[-1]}"
    if not (record.exists() and record.read_text() == str(arguments)):
        options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--target={target}"]
        run(sys.executable, "-m", "pip", "install", *options, *arguments)
        record.write_text(str(arguments))


def install_zig() -> Path:
    pip_install(FOLDER / "zig", "ziglang")
    return FOLDER / "zig" / "ziglang" / "zig"


def install_python(platform: str) -> Path:
    prefix = FOLDER / platform
    if not (prefix / "conda-meta").exists():
        if not shutil.which("micromamba"):
            sys.exit("This needs micromamba: https://mamba.readthedocs.io")
        where = [f"--prefix={prefix}", f"--platform={platform}", "--channel=conda-forge"]
        run("micromamba", "create", "--yes", "--quiet", *where, f"python={PYTHON_VERSION}")
    return prefix


def read_setup(system: str, machine: str) -> tuple[dict, dict]:
    """The names that setup.py defines on such a machine, and what it passes to `setup`."""
    with (
        mock.patch("platform.system", return_value=system),
        mock.patch("platform.machine", return_value=machine),
        mock.patch("setuptools.setup") as setup,
    ):
        names = {"__name__": "__main__"}
        exec(compile(Path("setup.py").read_text(), "setup.py", "exec"), names)
    return names, setup.call_args.kwargs


def check_macos() -> None:
    zig, prefix = install_zig(), install_python("osx-arm64")
    platform = ["--platform=macosx_14_0_arm64", f"--python-version={PYTHON_VERSION}"]
    pip_install(prefix / "packages", *platform, "numpy")
    headers = [f"include/python{PYTHON_VERSION}", "packages/numpy/_core/include"]
    for variable, language in (("CC", "cc"), ("CXX", "c++")):
        os.environ[variable] = shlex.join([str(zig), language, "-target", "aarch64-macos.11.0"])
    names, options = read_setup("Darwin", "arm64")
    objects = FOLDER / "macos"
    objects.mkdir(exist_ok=True)

    def compile_unit(unit) -> str:
        flags = [flag.replace("-march=armv8.2-a", "-mcpu=generic+v8_2a") for flag in unit.flags]
        included = [f"-isystem{prefix / folder}" for folder in headers]
        return replace(unit, flags=[*included, *flags, *UNOPTIMISED]).compile(objects)

    # With Python's library at hand, the linker refuses any symbol that nothing defines.
    python = prefix / "lib" / f"libpython{PYTHON_VERSION}.dylib"
    for module in options["ext_modules"]:
        units = [unit for source in module.sources for unit in names["units_of"](Path(source))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = list(pool.map(compile_unit, units))
        linker = [*shlex.split(os.environ["CXX"]), *UNOPTIMISED, "-shared", "-s"]
        run(*linker, *compiled, python, "-o", objects / f"{module.name}.dylib")
        print(f"{module.name} compiles and links for macOS on arm64")


def wine(*command: object, cwd: Path = ROOT, **settings: str) -> None:
    """Windows programs get pipes, as Python cannot start on what wine makes of other streams."""
    with subprocess.Popen(
        ["wine", *map(str, command)],
        cwd=cwd,
        env=os.environ | WINE_SETTINGS | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.stdin.close()
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    if process.returncode:
        sys.exit(f"{shlex.join(map(str, command))} ended with {process.returncode}")


def install_wine() -> None:
    if not shutil.which("wine"):
        run("tools/install_packages.sh", "wine", "wine64")
    temporary = FOLDER / "tmp"
    if not temporary.exists():
        wine("wineboot", "--init")
        # The relay knows drive Z alone.
        for name in ("TEMP", "TMP"):
            value = f"Z:{temporary}".replace("/", "\\")
            wine("reg", "add", r"HKCU\Environment", "/v", name, "/d", value, "/f")
        subprocess.run(["wineserver", "--wait"], env=os.environ | WINE_SETTINGS, check=True)
        temporary.mkdir()


def install_windows_packages(packages: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    # Of the build's, the one with a marker is ziglang, for which the relay stands in.
    building = [each for each in project["build-system"]["requires"] if ";" not in each]
    with mock.patch("Cython.Build.cythonize", return_value=[]):
        running = read_setup("Linux", "x86_64")[1]["install_requires"]
    platform = ["--platform=win_amd64", f"--python-version={PYTHON_VERSION}"]
    pip_install(packages, *platform, *building, *running, *WINDOWS_TEST_PACKAGES)
    pip_install(packages, *platform, "--no-deps", "silero-vad==6.3")
    # Wine 8 aborts on this call. Without it, shutil copies by reading and writing.
    (packages / "sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")


def install_relays(packages: Path) -> None:
    """Stands in for the ziglang package, which users build with, and for the tests' `cc`."""
    zig, cc = str(install_zig()), ["cc", "-target", "x86_64-windows-gnu", "-g0", "-O2"]
    # zig takes minutes to build its C library, and does so for each CPU and each setting of -s.
    # So the tests' programs share that of captured loops, and the relays that of setup.py.
    tests_cc = [zig, *cc, "-march=x86_64_v3"]
    relays = {packages / "ziglang" / "zig.exe": [zig], FOLDER / "bin" / "cc.exe": tests_cc}
    for relay, words in relays.items():
        relay.parent.mkdir(exist_ok=True)
        run(zig, *cc, "-s", f'-DZIG="{shlex.join(words)}"', "tools/wine_relay.c", "-o", relay)
    (packages / "ziglang" / "__init__.py").touch()


def check_windows(pytest_arguments: list[str]) -> None:
    prefix = install_python("win-64")
    python, packages = prefix / "python.exe", prefix / "Lib" / "site-packages"
    install_wine()
    install_windows_packages(packages)
    install_relays(packages)
    # Python spells this folder with a capital, and Linux's zig minds that.
    if not (prefix / "Include").exists():
        (prefix / "Include").symlink_to("include")
    build = Path("build", "windows")
    package = ROOT / build / "lib"
    shutil.rmtree(package, ignore_errors=True)
    folders = [f"--build-lib={build / 'lib'}", f"--build-temp={build / 'temp'}"]
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    settings = {} if has_avx512 else {"AVX512_CFLAGS": shlex.join(UNOPTIMISED)}
    wine(python, "setup.py", "--quiet", "build", *folders, **settings)

    def run_python(*arguments: object) -> None:
        wine(python, *arguments, cwd=package, PYTHONPATH=f"Z:{package};Z:{ROOT}")

    if not pytest_arguments:
        run_python("-m", "ms_dispatch", "check")
        run_python(f"Z:{ROOT}/tools/stream_silero.py")
    arguments = pytest_arguments or WINDOWS_TESTS
    tests = [f"Z:{ROOT / word}" if word.startswith("tests") else word for word in arguments]
    selection = ["-m", "not slow", "-k", f"not ({' or '.join(HANG_UNDER_WINE)})"]
    run_python("-m", "pytest", "-q", *selection, "-o", "pythonpath=", *tests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("system", choices=("windows", "macos"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="instead of the usual tests")
    options = parser.parse_args()
    os.chdir(ROOT)
    FOLDER.mkdir(parents=True, exist_ok=True)
    if options.system == "windows":
        check_windows(options.arguments)
    else:
        check_macos()


if __name__ == "__main__":
    main()
