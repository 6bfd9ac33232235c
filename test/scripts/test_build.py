"""The Makefile's probes really link, and name the variable to set. CI builds all of the CUDA back end, with no GPU."""

import os
import shutil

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


@needs_nvcc
def test_an_nccl_that_is_found_and_does_not_link(tmp_path):
    (tmp_path / "lib").mkdir()
    execute(["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "lib/libnccl.so"]).succeeded()
    assert_stops_before_compiling(tmp_path / "build", "NCCL_HOME", "BACKEND=cuda", f"NCCL_HOME={tmp_path}")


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
