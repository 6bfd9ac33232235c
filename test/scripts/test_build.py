"""The Makefile's probes really link, and name the variable to set. CI builds all of the CUDA back end, with no GPU."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import make
from trainer import execute

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc on PATH")


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def assert_stops_before_compiling(build, variable, *settings):
    failed = make(f"BUILD={build}", *settings, "program")
    assert failed.status != 0
    assert f"et {variable}" in failed.stderr, str(failed)
    assert list(build.glob("**/*.o")) == []
    return failed


def test_a_blas_whose_header_is_found_and_which_does_not_link(tmp_path):
    failed = assert_stops_before_compiling(tmp_path, "BLAS_FLAGS", "BACKEND=cpu", "BLAS_FLAGS=-lm")
    assert "undefined reference" in failed.stderr or "cblas.h" in failed.stderr


def test_an_mpi_whose_header_is_found_and_which_does_not_link(tmp_path):
    (tmp_path / "mpi.h").write_text("int MPI_Finalize(void);\n")
    wrapper = script(tmp_path / "mpicc", f'exec cc -I{tmp_path} "$@"')
    failed = assert_stops_before_compiling(tmp_path / "build", "MPICC", "BACKEND=cpu", f"MPICC={wrapper}")
    assert "MPI_Finalize" in failed.stderr


def test_a_missing_cuda_toolkit(tmp_path):
    assert_stops_before_compiling(tmp_path / "build", "CUDA_HOME", "BACKEND=cuda", f"CUDA_HOME={tmp_path}")


def test_an_nvcc_that_cannot_start(tmp_path):
    script(tmp_path / "bin/nvcc", "exit 127")
    failed = assert_stops_before_compiling(tmp_path / "build", "CUDA_HOME", "BACKEND=cuda", f"CUDA_HOME={tmp_path}")
    assert "nvcc does not run" in failed.stderr


@needs_nvcc
def test_an_nccl_that_is_found_and_does_not_link(tmp_path):
    (tmp_path / "lib").mkdir()
    execute(["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "lib/libnccl.so"]).succeeded()
    assert_stops_before_compiling(tmp_path / "build", "NCCL_HOME", "BACKEND=cuda", f"NCCL_HOME={tmp_path}")


def mock_library(path, function):
    path.parent.mkdir(parents=True, exist_ok=True)
    (source := path.with_name("source.c")).write_text(f"int {function}() {{ return 0; }}\n")
    execute(["cc", "-shared", "-fPIC", source, "-o", path]).succeeded()
    return path


def mock_nccl(home, name, version=22803):
    (home / "include").mkdir(parents=True, exist_ok=True)
    (home / "include/nccl.h").write_text(f"#define NCCL_VERSION_CODE {version}\nint ncclGetVersion(int *);\n")
    return mock_library(home / "lib" / name, "ncclGetVersion")


def mock_toolkit(root, folder=".", name="libcublasLt.so", release="12.4", compiles=True):
    """Returns its cuBLASLt. As in pip's wheels, nvcc also names a folder that is not there."""
    files = root / folder
    (files / "include").mkdir(parents=True)
    (files / "include/cublasLt.h").write_text("int cublasLtGetVersion(void);\n")
    library = mock_library(files / "lib" / name, "cublasLtGetVersion")
    execute(["ar", "rc", files / "lib/libcudart_static.a"]).succeeded()
    paths = f'#$ INCLUDES="-I{files}/include"\n#$ LIBRARIES= "-L{files}/lib64/stubs" "-L{files}/lib64"'
    answers = f"--dryrun) echo '{paths.replace('lib64', 'lib') if folder != '.' else paths}' >&2;;"
    answers += f"--version) echo 'release {release}, V';; --list-gpu-code) printf 'sm_70\\nsm_80\\nsm_90\\n';;"
    script(
        root / "bin/nvcc", f"case $1 in {answers} *) {'true' if compiles else 'echo unsupported GNU >&2; false'};; esac"
    )
    return library


@pytest.mark.parametrize("source", ["conda", "pip", "NCCL_HOME"])
def test_the_linker_opens_the_libraries_that_belong_to_the_toolkit(tmp_path, source):
    """The decoys stand where the system's copies would."""
    for name, function in (("libnccl.so", "ncclGetVersion"), ("libcublasLt.so", "cublasLtGetVersion")):
        mock_library(tmp_path / "system" / name, function)
    root, settings = tmp_path / "nvidia/cu13", []
    if source == "conda":
        wanted = [mock_toolkit(root, "targets/x86_64-linux"), mock_nccl(root, "libnccl.so")]
    else:
        home = tmp_path / ("nvidia/nccl" if source == "pip" else "elsewhere")
        wanted = [mock_toolkit(root, name="libcublasLt.so.13"), mock_nccl(home, "libnccl.so.2")]
        settings = [f"NCCL_HOME={home}"] if source == "NCCL_HOME" else []
    settings += ["BACKEND=cuda", "GPU_ARCH=90", "MPI=0", f"BUILD={tmp_path}", "CC=cc -Wl,--trace"]
    env = {"PATH": f"{root}/bin:{os.environ['PATH']}", "LIBRARY_PATH": str(tmp_path / "system"), "CUDA_HOME": ""}
    opened = make(*settings, tmp_path / "flags", env=env).succeeded().stdout.split()
    assert {Path(file).resolve() for file in opened if "libnccl" in file or "libcublas" in file} == set(wanted)


@pytest.mark.parametrize(
    ("variable", "arch", "compiles", "nccl"),
    [
        ("GPU_ARCH", 70, True, 22803),
        ("CUDA_HOME", 100, True, 22803),
        ("NVCCFLAGS", 90, False, 22803),
        ("NCCL_HOME", 90, True, 21605),
    ],
)
def test_a_toolkit_that_cannot_build_the_kernels(tmp_path, variable, arch, compiles, nccl):
    mock_toolkit(tmp_path, compiles=compiles)
    mock_nccl(tmp_path, "libnccl.so", nccl)
    settings = ("BACKEND=cuda", "MPI=0", f"CUDA_HOME={tmp_path}", f"GPU_ARCH={arch}")
    assert_stops_before_compiling(tmp_path / "build", variable, *settings)


@pytest.mark.parametrize(("release", "warns"), [("12.2", True), ("12.4", False), ("12.10", False)])
def test_an_old_toolkit_gets_a_warning(tmp_path, release, warns):
    mock_toolkit(tmp_path, release=release)
    mock_nccl(tmp_path, "libnccl.so")
    settings = ("BACKEND=cuda", "GPU_ARCH=90", "MPI=0", f"CUDA_HOME={tmp_path}", f"BUILD={tmp_path}")
    assert ("12.4 or later" in make(*settings, tmp_path / "flags").succeeded().stderr) == warns


@needs_nvcc
def test_the_cuda_build_needs_no_gpu(tmp_path):
    script(tmp_path / "bin/nvidia-smi", "echo 'No devices were found'; exit 6")
    no_gpu = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    build = tmp_path / "build"
    make("BACKEND=cuda", f"BUILD={build}", build / "kernels/cuda/common/sums.o", env=no_gpu).succeeded()
    assert b"sm_90a" in (build / "kernels/cuda/common/sums.o").read_bytes()


def test_a_changed_header_is_noticed_however_the_build_folder_is_spelled(tmp_path):
    def compiles(folder, *flags):
        return (
            "compile" in make("BACKEND=cpu", f"BUILD={folder}", f"{folder}/lib/base/crc32.o", *flags).succeeded().stdout
        )

    other = tmp_path / ".." / tmp_path.name
    assert [compiles(tmp_path), compiles(other), compiles(other, "-W", "lib/base/crc32.h")] == [True, False, True]
