"""Builds the extensions: the Cython modules, and `native._native`."""

from __future__ import annotations

import compileall
import functools
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy
import pybind11
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import PlatformError

DEPENDENCIES = [
    "numpy>=2.0",
    "onnx>=1.19",
    "protobuf",
    "ml_dtypes!=0.7.0",
    "rich>=13",
    "xxhash>=3",
    "filelock>=3.12",
]
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# It has no wheel for a free-threaded Python, and only the ops on regular expressions need it.
if not IS_FREE_THREADED:
    DEPENDENCIES.append("google-re2>=1.1")

SYSTEM = runpy.run_path("ms_dispatch/system.py")
CSRC = Path("csrc")
KERNEL_SOURCES = sorted((CSRC / "kernels").glob("*/*.c"))
#: The folders that exported C and run-time compilation read, shipped inside the package.
SHIPPED_FOLDERS = ("include", "simd", "kernels", "embedded", "jit")
#: Those that have no other source. `dispatch._core` has.
CYTHON_MODULES = (
    "ms_dispatch.fusion._editor",
    "ms_dispatch.graph.dims",
    "ms_dispatch.graph.nodes",
    "ms_dispatch.graph.spec",
    "ms_dispatch.importer.wire",
    "ms_dispatch.native.objects",
    "ms_dispatch.plan.precedents",
    "ms_dispatch.plan.repeats",
    "ms_dispatch.program._rows",
    "ms_dispatch.program.arena",
    "ms_dispatch.program.tensors",
    "ms_dispatch.runtime.operands",
    "ms_dispatch.tracing._entry",
)

if platform.machine().lower() in ("x86_64", "amd64"):
    LEVELS = {"baseline": [], "avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}
    VNNI_FLAGS = ["-march=x86-64-v4", "-mavx512vnni"]
    EXTENSIONS = {
        "vnni": ("avx512vnni", VNNI_FLAGS),
        "amx": ("avx512amx", [*VNNI_FLAGS, "-DMSD_AMX=1"]),
    }
elif platform.machine().lower() in ("aarch64", "arm64"):
    LEVELS = {"neon": []}
    EXTENSIONS = {"dotprod": ("neondot", ["-march=armv8.2-a+dotprod"])}
else:
    LEVELS, EXTENSIONS = {"baseline": []}, {}

COMMON_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Icsrc", "-Icsrc/include"]
# Contraction would make a result depend on the ISA level; kernels ask for FMA by name.
KERNEL_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
CXX_FLAGS = ["-std=c++17", "-O2", "-DNDEBUG", "-pthread"]
if platform.system() == "Linux":
    # A small eager call makes several calls into Python, and a jump saved on each is 4% of it.
    CXX_FLAGS.append("-fno-plt")
PYTHON_ABI = sysconfig.get_config_var("EXT_SUFFIX").split(".")[1]
#: What Cython prints for one release of NumPy may not compile against another. And builds for
#: several Pythons may run at once.
CYTHON_FOLDER = f"build/cython/{PYTHON_ABI}-numpy-{numpy.__version__}"
PYTHON_HEADERS = (sysconfig.get_path("include"), numpy.get_include(), pybind11.get_include())
if SYSTEM["IS_WINDOWS"]:
    # Python's headers work these out for MSVC alone, or not at all.
    CXX_FLAGS += ["-DMS_WIN64", "-DPy_GIL_DISABLED"] if IS_FREE_THREADED else ["-DMS_WIN64"]

NO_COMPILER = """ms_dispatch is built with GCC or Clang, and there is no {program!r}. Install one:
  Debian, Ubuntu:  sudo apt install build-essential python3-dev
  Fedora, RHEL:    sudo dnf install gcc-c++ python3-devel
  macOS:           xcode-select --install
  Windows:         pip install ziglang
Or set {variable} to a compiler that you have."""

NO_HEADERS = """ms_dispatch is built with Python's headers, and {folder} lacks them. Install them:
  Debian, Ubuntu:  sudo apt install python{version}-dev
  Fedora, RHEL:    sudo dnf install python{version}-devel"""


def program_of(compiler: str) -> list[str]:
    words = SYSTEM["compiler"](compiler, sysconfig.get_config_var(compiler))
    if shutil.which(words[0]) is None:
        raise PlatformError(NO_COMPILER.format(program=words[0], variable=compiler))
    return words


def through_ccache(command: list[str]) -> list[str]:
    """Where ccache is installed, builds in other folders and for other Pythons share objects."""
    is_known = Path(command[0]).name in ("cc", "c++", "gcc", "g++", "clang", "clang++")
    return ["ccache", *command] if is_known and shutil.which("ccache") else command


@functools.cache
def assembles_amx() -> bool:
    """The kernels use no intrinsics for AMX, but an old assembler lacks its instructions."""
    probe = b'void probe(void) { __asm__("tdpbf16ps %tmm2, %tmm1, %tmm0"); }'
    with tempfile.TemporaryDirectory() as folder:
        command = [*program_of("CC"), "-xc", "-c", "-", "-o", str(Path(folder, "probe.o"))]
        return subprocess.run(command, input=probe, capture_output=True).returncode == 0


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    name: str
    flags: list[str]

    def command(self, target: Path) -> list[str]:
        compiler, flags = ("CC", "CFLAGS") if self.source.suffix == ".c" else ("CXX", "CXXFLAGS")
        # So that a build for tests spends no time on kernels that the machine cannot run.
        if "-march=x86-64-v4" in self.flags and "AVX512_CFLAGS" in os.environ:
            flags = "AVX512_CFLAGS"
        words = SYSTEM["compiler_command"](program_of(compiler), [*COMMON_FLAGS, *self.flags])
        words += shlex.split(os.environ.get(flags, ""))
        return [*words, "-MMD", "-c", str(self.source), "-o", str(target)]

    def compile(self, folder: Path) -> str:
        """Compiles unless the command and every file that it read are unchanged."""
        target = folder / f"{self.name}.o"
        command, record = self.command(target), target.with_suffix(".command")
        if not (record.exists() and record.read_text() == str(command) and is_fresh(target)):
            print(f"compiling {self.name}\n", end="", flush=True)
            subprocess.run(through_ccache(command), check=True)
            record.write_text(str(command))
        return str(target)


def is_fresh(target: Path) -> bool:
    if not target.exists():
        return False
    _, _, listed = target.with_suffix(".d").read_text().partition(": ")
    sources = [Path(word) for word in listed.split() if word != "\\"]
    return all(path.exists() and path.stat().st_mtime <= target.stat().st_mtime for path in sources)


def kernel_builds(source: Path) -> dict[str, list[str]]:
    """The flags of a kernel source's builds: every ISA level, and the extensions that it names.

    One that defines MSD_EXTENSIONS_ONLY is built for those alone.
    """
    named = re.search(r'#define MSD_EXTENSIONS "(.*)"', source.read_text())
    features = named[1].split() if named else []
    if "amx" in features and not (platform.system() == "Linux" and assembles_amx()):
        features.remove("amx")
    extended = dict(EXTENSIONS[feature] for feature in features if feature in EXTENSIONS)
    return extended if "#define MSD_EXTENSIONS_ONLY" in source.read_text() else LEVELS | extended


def units_of(source: Path) -> list[Unit]:
    if source in KERNEL_SOURCES:
        return [
            Unit(source, name, [*KERNEL_FLAGS, *flags, f"-DMSD_TABLE=msd_{name}"])
            for level, flags in kernel_builds(source).items()
            for name in [f"{source.stem}_{level}"]
        ]
    flags = [*CXX_FLAGS, *(f"-isystem{folder}" for folder in PYTHON_HEADERS)]
    if source.name == "kernel_tables.cpp":
        tables = (
            f"X({each.parent.name},{each.stem},{level})"
            for each in KERNEL_SOURCES
            for level in kernel_builds(each)
        )
        flags.append(f"-DMSD_TABLES(X)={' '.join(tables)}")
    # The kernels' objects serve every Python, but these do not.
    return [Unit(source, f"{source.parent.name}_{source.stem}.{PYTHON_ABI}", flags)]


def link_for_windows(objects: list[str], target: Path) -> None:
    """setuptools would use MSVC. The C++ library is linked in, so that users need no DLL."""
    version = sysconfig.get_config_var("py_version_nodot") + ("t" if IS_FREE_THREADED else "")
    python = Path(sysconfig.get_config_var("installed_base"), "libs", f"python{version}.lib")
    flags = ["-shared", "-static", "-pthread", "-O2", "-s", *objects, str(python)]
    # The linker leaves other files beside its result.
    with tempfile.TemporaryDirectory() as folder:
        linked = Path(folder, target.name)
        command = SYSTEM["compiler_command"](program_of("CXX"), [*flags, "-o", str(linked)])
        subprocess.run(command, check=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(linked, target)


class BuildExtensions(build_ext):
    """Compiles in parallel and incrementally, and each kernel source once per ISA level."""

    def build_extension(self, ext: Extension) -> None:
        if not Path(PYTHON_HEADERS[0], "Python.h").exists():
            version = sysconfig.get_python_version()
            raise PlatformError(NO_HEADERS.format(folder=PYTHON_HEADERS[0], version=version))
        # pip gives an editable install a fresh folder each time, which would rebuild everything.
        folder = Path("build", "editable") if self.editable_mode else Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        units = [unit for source in ext.sources for unit in units_of(Path(source))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda unit: unit.compile(folder), units))
        if SYSTEM["IS_WINDOWS"]:
            link_for_windows(objects, Path(self.get_ext_fullpath(ext.name)))
            return
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["m"],
            extra_postargs=["-pthread"],
            target_lang="c++",
        )


class BuildPackage(build_py):
    """Ships the C sources as `ms_dispatch/csrc`."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # pip does this for a wheel; without it, start-up is several times slower.
            compileall.compile_dir("ms_dispatch", quiet=1)
            return
        for name in SHIPPED_FOLDERS:
            target = Path(self.build_lib, "ms_dispatch", "csrc", name)
            shutil.copytree(CSRC / name, target, dirs_exist_ok=True)


def cxx_sources(*folders: str) -> list[str]:
    return [str(path) for folder in folders for path in sorted((CSRC / folder).glob("*.cpp"))]


dispatch = Extension(
    "ms_dispatch.dispatch._core",
    ["ms_dispatch/dispatch/_core.pyx", *cxx_sources("registry")],
    language="c++",
)
alone = [
    Extension(name, [name.replace(".", "/") + ".pyx"], language="c++") for name in CYTHON_MODULES
]
native = Extension(
    "ms_dispatch.native._native", [*cxx_sources("python", "runtime"), *map(str, KERNEL_SOURCES)]
)

setup(
    install_requires=DEPENDENCIES,
    ext_modules=[
        *cythonize([dispatch, *alone], build_dir=CYTHON_FOLDER, language_level=3),
        native,
    ],
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPackage},
)
