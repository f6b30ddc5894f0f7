"""Two hosts on one machine: network namespaces with a cable between them, each named as Debian names a host."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

NAMES = ("first", "second")
ADDRESSES = ("10.0.0.1", "10.0.0.2")


def inside(host, *command):
    return ["nsenter", f"--target={host}", "--net", "--uts", "--mount", f"--wd={os.getcwd()}", *map(str, command)]


def shell(host, script):
    subprocess.run(inside(host, "sh", "-ec", script), check=True)


@contextmanager
def two_hosts(folder):
    """Yields the process that stands for each."""
    probe = "unshare --net --uts --mount sh -ec 'ip link add name one type veth peer name two; tc qdisc show'"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs root and iproute2")
    with ExitStack() as stack:
        hosts = []
        for _ in NAMES:
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; read line"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            holder.stdout.readline()
            hosts.append(holder.pid)
        shell(hosts[0], f"ip link add name eth0 type veth peer name eth0 netns {hosts[1]}")
        for own, other in ((0, 1), (1, 0)):
            names = folder / NAMES[own]
            names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {NAMES[own]}\n{ADDRESSES[other]} {NAMES[other]}\n")
            shell(hosts[own], f"hostname {NAMES[own]}; mount --bind {names} /etc/hosts; ip link set lo up")
            shell(hosts[own], f"ip address add {ADDRESSES[own]}/24 dev eth0; ip link set eth0 up")
        yield hosts


def move_to_own_host(hosts):
    """For a rank of `run_ranks` that has not joined the others yet."""
    host = hosts[int(os.environ["RANK"])]
    folder = os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{host}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)
    os.environ.update(MASTER_ADDR=NAMES[0], LOCAL_RANK="0", CUDA_VISIBLE_DEVICES="")
