"""Every check of the project. `scripts/test` runs the default sessions; `nox -l` lists them all."""

import itertools
import os
import re
import shutil
import sys
import sysconfig
import tarfile
from collections.abc import Iterable
from pathlib import Path

import nox

BACKENDS = ("tensorflow", "jax", "torch", "numpy")
OTHER_PYTHONS = ("3.12", "3.13")
# With these, one session under JAX runs every test that needs no torch.
WITHOUT_TORCH = ["jax", "remote", "tfds", "zarr", "examples"]
TORCH = "torch==2.13.0"
# These are installed without their dependencies, which include a renderer and pins on old releases.
FIELD_PEERS = "robomimic==0.3.0", "the_well==1.2.0", "monai==1.6.2"
ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
(LOOP,) = PROJECT["tool"]["setuptools"]["ext-modules"]
# How to build for each way of reading arrays.
READ_PATHS = {"numpy": {"CC": "false"}, "compiled": {}}
# Python frees little at exit, and its own allocator would hide overruns of small blocks.
# libhdf5 frees with `free` what a filter of hdf5plugin got from `new[]`.
SANITIZED = {
    "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
    "PYTHONMALLOC": "malloc",
    "KERAS_BACKEND": BACKENDS[0],
}
WARNINGS = "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wpedantic", "-Werror"

nox.options.default_venv_backend = "uv|virtualenv"
# uv installs no bytecode. With this set, as in many containers, every process that a test starts
# would compile TensorFlow anew, which triples the time of its import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def install(
    session: nox.Session, extras: list[str], *groups: str, pins: Iterable[str] = ()
) -> None:
    requirements = [*nox.project.dependency_groups(PROJECT, *groups), *pins]
    if "torch" in extras:
        requirements.append(torch_wheel(session))
    # uv would reuse an earlier build, whose C extension may be stale or deleted.
    anew = ["--reinstall-package=crossfeed"] if session.venv_backend == "uv" else []
    session.install("--editable", f".[{','.join(extras)}]", *requirements, *anew)
    share_bytecode(session)


def share_bytecode(session: nox.Session) -> None:
    """Spares a session the compiling of libraries that another has imported: 20 s a process.

    uv links one copy of a release into every environment, so a file's time tells releases apart.
    """
    prefix = session.cache_dir.resolve() / "bytecode"
    for site in Path(session.virtualenv.location).glob("lib/*/site-packages"):
        mirror = prefix / site.relative_to(site.anchor)
        shutil.rmtree(mirror, ignore_errors=True)
        mirror.mkdir(parents=True)
        for module in site.glob("*/__init__.py"):
            shared = prefix / "shared" / f"{module.parent.name}-{module.stat().st_mtime_ns}"
            shared.mkdir(parents=True, exist_ok=True)
            (mirror / module.parent.name).symlink_to(shared)
    session.env["PYTHONPYCACHEPREFIX"] = str(prefix)


def run_suite(session: nox.Session, backend: str, *options: str) -> None:
    workers = min((os.cpu_count() or 1) + 1, 4)  # Many tests wait for a process or a server.
    arguments = session.posargs or [f"--numprocesses={workers}", "--dist=worksteal"]
    if backend != "tensorflow":
        # oneDNN's rewriting of every pipeline takes a tenth of the time. One session covers it.
        session.env["TF_ENABLE_ONEDNN_OPTS"] = "0"
    session.run("pytest", "--quiet", *options, *arguments, env={"KERAS_BACKEND": backend})


def compile_loop(session: nox.Session, compiler: str, target: Path, *options: str) -> None:
    python = "-isystem", sysconfig.get_path("include")
    flags = *LOOP["extra-compile-args"], *options, *python, "-shared", "-fPIC"
    session.run(compiler, *flags, *LOOP["sources"], "-o", str(target), external=True)


def sanitized_copy(session: nox.Session, compiler: str, sanitizers: str) -> Path:
    """Copies the source and the tests, so that the checkout keeps its ordinary extension."""
    copy = Path(session.create_tmp()).resolve()
    shutil.rmtree(copy)
    for folder in ("adapters", "crossfeed", "loaders", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", copy)
    options = "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    compile_loop(session, compiler, copy / "loaders/arrays/compiled/_loop.abi3.so", *options)
    return copy


def torch_wheel(session: nox.Session) -> str:
    """Fetched by pip, whose configuration is where a machine says which build of torch it wants.

    Given the file, uv unpacks it once and links it into every session.
    """
    folder = session.cache_dir / TORCH
    if not any(folder.glob("*.whl")):
        pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
        options = "--no-deps", "--dest", str(folder)
        session.run_install(*pip, "download", *options, TORCH, external=True, silent=True)
    return str(next(folder.glob("*.whl")))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, strict mypy on the source, and the C compiler's warnings as errors."""
    install(session, ["jax", "torch", "remote", "zarr"], "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "-p", "crossfeed")
    compile_loop(session, "cc", Path(session.create_tmp(), "loop.so"), *WARNINGS)


@nox.session
@nox.parametrize("backend", BACKENDS, ids=BACKENDS)
def tests(session: nox.Session, backend: str) -> None:
    """The test suite under one Keras backend, with no other framework installed."""
    # Keras's NumPy backend cannot be imported without JAX.
    # The TFDS tests do not depend on the backend, so one session runs them.
    framework = {"tensorflow": ["tfds"], "numpy": ["jax"]}.get(backend, [backend])
    groups = ["test"] if backend == "numpy" else ["test", f"test-{backend}"]
    install(session, [*framework, "remote", "zarr", "examples"], *groups)
    run_suite(session, backend, "--skip-other-backends", "--durations=15")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail at any warning. `-- serve` shows it on loopback."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", *(session.posargs or ["build"]), "--strict")


@nox.session
def parity(session: nox.Session) -> None:
    """Separate processes, one for each Keras backend, yield the same bytes."""
    install(session, ["jax", "torch"], "test")
    session.run("python", "-m", "tests.parity")


def build_package(session: nox.Session, folder: Path, read_path: str) -> tuple[Path, Path]:
    """Returns an sdist, which has all the C, and the wheel that was built from it."""
    installer = "uv" if session.venv_backend == "uv" else "pip"
    command = "python", "-m", "build", "--installer", installer, "-o", str(folder / read_path)
    session.run(*command, silent=True, env=READ_PATHS[read_path])
    (sdist,) = (folder / read_path).glob("*.tar.gz")
    (wheel,) = (folder / read_path).glob("*-abi3-*.whl")
    with tarfile.open(sdist) as archive:
        packed = {ROOT / name.partition("/")[2] for name in archive.getnames()}
    if missing := set(ROOT.glob("loaders/**/*.[ch]")) - packed:
        session.error(f"The sdist lacks {min(missing)}.")
    return sdist, wheel


def installed_batches(session: nox.Session, folder: Path, read_path: str) -> str:
    """Checks the installed package outside the checkout, and returns digests of its batches."""
    share_bytecode(session)
    with session.chdir(folder):
        session.run("crossfeed", "--version")
        check = "python", str(ROOT / "tests" / "check_installed.py"), str(ROOT), read_path
        return str(session.run(*check, silent=True, stderr=None))


@nox.session
def build(session: nox.Session) -> None:
    """Build wheels from the sdist, without a compiler and with one, and run each by itself."""
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder)
    session.install("build[uv]")
    digests = set()
    for read_path in READ_PATHS:
        _, wheel = build_package(session, folder, read_path)
        session.install(f"{wheel}[zarr,examples]")
        digests.add(installed_batches(session, folder, read_path))
    if len(digests) != 1:
        session.error("The two wheels give different batches:\n" + "\n".join(digests))
    shutil.copytree(ROOT / "examples", folder / "examples")
    with session.chdir(folder):
        session.run("python", "examples/train.py", "--epochs=2", env={"KERAS_BACKEND": BACKENDS[0]})


@nox.session(default=False)
def installs(session: nox.Session) -> None:
    """pip installs a wheel, an sdist and the last commit's git URL, with a compiler and without."""
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder)
    project = PROJECT["project"]
    requirements = *project["dependencies"], *project["optional-dependencies"]["zarr"]
    session.install("abi3audit", "build[uv]", "pip", *requirements)
    # pip's cache would answer with a wheel that was built under the other setting.
    pip = "python", "-m", "pip", "install", "--no-cache-dir", "--no-deps", "--force-reinstall"
    digests = set()
    for read_path, variables in READ_PATHS.items():
        sdist, wheel = build_package(session, folder, read_path)
        if read_path == "compiled":
            session.run("abi3audit", "--strict", "--summary", str(wheel))
        for package in (str(wheel), str(sdist), f"git+{ROOT.as_uri()}"):
            session.run(*pip, package, silent=True, env=variables)
            digests.add(installed_batches(session, folder, read_path))
    if len(digests) != 1:
        session.error("The installations give different batches:\n" + "\n".join(digests))
    session.log(f"All give these batches:\n{digests.pop()}")


@nox.session(default=False)
def lowest(session: nox.Session) -> None:
    """The test suite, with each dependency at the lowest version that is declared. Not torch's."""
    project = PROJECT["project"]
    extras = [project["optional-dependencies"][extra] for extra in WITHOUT_TORCH]
    declared = itertools.chain(project["dependencies"], *extras)
    pins = [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in declared]
    install(session, WITHOUT_TORCH, "test", "test-jax", "test-tensorflow", pins=pins)
    run_suite(session, "jax")


@nox.session(default=False, python=OTHER_PYTHONS)
def pythons(session: nox.Session) -> None:
    """The test suite under another Python, with the newest libraries that it gets. Not torch."""
    install(session, WITHOUT_TORCH, "test", "test-jax", "test-tensorflow")
    run_suite(session, "jax")


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Regenerate docs/performance.md, or run one benchmark: `-- loading --workloads raw`."""
    install(session, ["jax", "torch", "zarr"], "bench")
    session.install("--no-deps", *FIELD_PEERS)
    # zea's releases conflict with each other and with TensorFlow, so each gets a folder.
    peers = Path(session.create_tmp()).resolve()
    for version in ("0.0.11", "0.1.8"):
        install_zea(session, version, peers)
    name, *arguments = session.posargs or ["page"]
    command = "python", "-m", f"benchmarks.{name}", *arguments
    session.run(*command, env={"CROSSFEED_PEERS": str(peers)})


@nox.session(default=False)
def zea(session: nox.Session) -> None:
    """`make_dataloader` gives the batches of the real zea 0.0.11, across its options."""
    install(session, [], "test", "zea")
    folder = install_zea(session, "0.0.11", Path(session.create_tmp()).resolve())
    environment = {"PYTHONPATH": str(folder), "KERAS_BACKEND": "tensorflow"}
    session.run("pytest", "--quiet", "tests/zea/against_zea.py", *session.posargs, env=environment)


@nox.session(default=False)
def fields(session: nox.Session) -> None:
    """Windows and patches equal those of the real robomimic, the Well, xarray and MONAI."""
    install(session, ["torch"], "test", "fields")
    session.install("--no-deps", *FIELD_PEERS)
    tests = sorted(map(str, ROOT.glob("tests/fields/against_*.py")))
    session.run("pytest", "--quiet", *tests, *session.posargs)


@nox.session(default=False)
def fuzz(session: nox.Session) -> None:
    """Fuzz the TFRecord framing for a minute. Arguments go to libFuzzer."""
    install(session, [], "fuzz")
    options = session.posargs or ["-max_total_time=60"]
    session.run("python", "-m", "tests.loaders.tfrecord.fuzz", *options)


@nox.session(default=False)
def sanitize(session: nox.Session) -> None:
    """The tests of the compiled loop and of HDF5 and Zarr, under ASan and UBSan."""
    install(session, ["remote", "zarr"], "test", "test-tensorflow")
    runtime = session.run("gcc", "-print-file-name=libasan.so", silent=True, external=True)
    # Otherwise ASan could not intercept C++ exceptions in libraries that are loaded later.
    preload = {"LD_PRELOAD": f"{str(runtime).strip()} libstdc++.so.6"}
    tests = session.posargs or [
        "tests/loaders/arrays",
        "tests/loaders/hdf5/test_against_h5py.py",
        "tests/loaders/zarr/test_against_zarr.py",
        "-k not under_a_cap_on_memory",  # ASan's shadow memory alone passes any such cap.
    ]
    with session.chdir(sanitized_copy(session, "gcc", "address,undefined")):
        session.run("pytest", "--quiet", "--capture=sys", *tests, env=SANITIZED | preload)


@nox.session(default=False)
def fuzz_loop(session: nox.Session) -> None:
    """Fuzz the compiled loop for a minute. It needs clang. Arguments go to libFuzzer."""
    install(session, [], "test", "fuzz")
    runtime = next(Path(session.virtualenv.location).rglob("asan_with_fuzzer.so"))
    command = "python", "-m", "tests.loaders.arrays.compiled.fuzz"
    options = session.posargs or ["-max_total_time=60"]
    with session.chdir(sanitized_copy(session, "clang", "address,undefined,fuzzer-no-link")):
        session.run(*command, *options, env=SANITIZED | {"LD_PRELOAD": str(runtime.resolve())})


def install_zea(session: nox.Session, version: str, parent: Path) -> Path:
    folder = parent / f"zea-{version}"
    session.install("--no-deps", "--target", str(folder), f"zea=={version}")
    return folder
