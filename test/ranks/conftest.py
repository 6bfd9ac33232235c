"""Mock GPUs, and two hosts: network namespaces with names of their own and one cable between them."""

import functools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import Trainer
from trainer import ROOT, execute

MOCK = ROOT / "test/ranks/mock"
ADDRESSES = ["10.0.0.1", "10.0.0.2"]


@pytest.fixture(scope="session")
def built_for(cpu_bf16, tmp_path_factory):
    """The bf16 build, with the CUDA back end's collectives. They come first, so they win over the CPU's."""

    @functools.cache
    def link(version):
        program, build = tmp_path_factory.mktemp("mock") / "train_qwen", cpu_bf16.program.parent
        sources = [*ROOT.glob("kernels/cuda/collectives/nccl_*.cu"), MOCK / "gpu.cc"]
        own = [
            ROOT / "train_qwen.cu",
            *ROOT.glob("lib/*/*.c"),
            *ROOT.glob("kernels/*.c"),
            *ROOT.glob("kernels/cpu/*.c"),
        ]
        objects = [build / file.relative_to(ROOT).with_suffix(".o") for file in own if file.stem != "transport_none"]
        flags = ["-std=c++17", "-Wall", "-Wextra", f"-I{MOCK}", f"-I{ROOT}", f"-DNCCL_VERSION_CODE={version}"]
        wraps = [f"-Wl,--wrap={name}" for name in ("backend_init", "backend_free_bytes", "device_allocate")]
        libraries = (build / "flags").read_text().split()  # the build's settings, among them what it links
        libraries = [word for word in libraries if word.startswith(("-l", "-L", "-Wl", "-fopenmp", "-pthread"))]
        command = ["mpicc", *flags, "-DPRECISION_BF16", "-x", "c++", *sources, "-x", "none", *objects, *wraps]
        execute([*command, "-Wl,--allow-multiple-definition", *libraries, "-lstdc++", "-o", program]).succeeded()
        return Trainer(program, cpu_bf16.model, tmp_path_factory)

    return link


@pytest.fixture(scope="session")
def gpus(built_for):
    return built_for(22809)


@dataclass
class Hosts:
    prefix: str
    login: Path  # stands for ssh

    def ip(self, host, *words):
        execute(["ip", "-n", self.prefix + ADDRESSES[host], *words]).succeeded()

    def on(self, host, *command):
        return [self.login, ADDRESSES[host], "--", *command]

    def mpirun(self, command, ranks_a_host, interface="cable"):
        settings = {"plm_rsh_agent": self.login, "oob_tcp_if_include": "cable", "btl_tcp_if_include": interface}
        flags = [word for name, value in settings.items() for word in ("--mca", name, value)]
        hosts = ",".join(f"{address}:{ranks_a_host}" for address in ADDRESSES)
        return self.on(0, "mpirun", *flags, "--host", hosts, *command)


@pytest.fixture
def hosts(tmp_path):
    made = Hosts(f"train_qwen-{os.getpid()}-", tmp_path / "login")
    first, second = (made.prefix + address for address in ADDRESSES)
    if not shutil.which("ip") or execute(["ip", "netns", "add", first]).status != 0:
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    try:
        execute(["ip", "netns", "add", second]).succeeded()
        made.ip(0, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second)
        for host, address in enumerate(ADDRESSES):
            made.ip(host, "address", "add", f"{address}/24", "dev", "cable")
            for interface in ("cable", "lo"):
                made.ip(host, "link", "set", interface, "up")
        # Like ssh, it gives its words to a shell, unless they follow --.
        made.login.write_text(
            '#!/bin/sh\nhost=$1; shift\nif [ "$1" = -- ]; then shift; else set -- sh -c "$*"; fi\n'
            f'exec ip netns exec {made.prefix}$host unshare --uts sh -c \'hostname "$0" && exec "$@"\' '
            'host${host##*.} "$@"\n'
        )
        made.login.chmod(0o755)
        yield made
    finally:
        for name in (first, second):
            for process in execute(["ip", "netns", "pids", name]).stdout.split():  # all were started by the test
                execute(["kill", "-KILL", process])
            execute(["ip", "netns", "delete", name])
