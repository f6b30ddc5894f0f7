import psutil
import pytest

from engine.hardware.host import available_memory

MIB = 1 << 20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_slurm_jobs_limit_applies_to_its_steps(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.current": 10 * MIB,
        "sys/fs/cgroup/job/memory.max": 100 * MIB,
        "sys/fs/cgroup/job/memory.current": 70 * MIB,
        "sys/fs/cgroup/job/memory.stat": f"anon {50 * MIB}\ninactive_file {15 * MIB}\nactive_file {5 * MIB}",
    }
    assert available_memory(write(tmp_path, files)) == 50 * MIB


def test_a_container_with_cgroup_v1_sees_its_group_as_the_root(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 64 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 24 * MIB,
    }
    assert available_memory(write(tmp_path, files)) == 40 * MIB


def test_without_cgroups_the_machine_counts(tmp_path):
    assert available_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.2)
