"""Two hosts whose names resolve to loopback, with only MASTER_ADDR set."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import engine
from engine.cli.main import main
from engine.cli.rank import run_as_rank
from engine.config.read import from_values
from engine.config.schema import Config
from engine.parallel.launch import lifeline, rendezvous
from engine.parallel.ranks import join
from engine.training.loop.train import run
from tests.support import reference, tiny
from tests.support.hosts import inside, move_to_own_host, shell, two_hosts
from tests.support.layouts import BATCHES, LEARNING_RATE, assert_same_run, reference_steps, train_steps
from tests.support.ranks import ROOT, run_ranks, run_to_failure

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks run on the CPU")


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield hosts


def train_in_each_mode(hosts, base, adapter):
    move_to_own_host(hosts)
    layouts = [{"parallel": "ddp"}, {"parallel": "fsdp"}, {"parallel": "pipeline"}]
    return [train_steps(engine.load(base, init_adapter=adapter, dtype="fp32", **layout)) for layout in layouts]


def test_two_hosts_give_the_same_numbers_as_one_process(hosts, base, adapter):
    expected = reference_steps(reference.load(base, adapter))
    for results in zip(*run_ranks(2, train_in_each_mode, hosts, base, adapter, timeout=100), strict=True):
        assert_same_run(results, expected)


def test_under_torchrun(hosts, base, adapter, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", BATCHES[0])
    keys = {"model": base, "init_adapter": adapter, "data": data, "output_dir": tmp_path / "run"}
    keys |= {"learning_rate": LEARNING_RATE, "parallel": "fsdp"}
    command = [ROOT / "launch/torchrun.sh", *(f"--{key}={value}" for key, value in keys.items())]
    env = os.environ | {"NNODES": "2", "MASTER_ADDR": "first"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    nodes = [subprocess.Popen(inside(host, *command), env=env | {"NODE_RANK": str(n)}) for n, host in enumerate(hosts)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    expected = reference.loss(reference.load(base, adapter), BATCHES[0]).item()
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"] == pytest.approx(expected, rel=1e-5)


def plan_of(hosts, base, data, folder):
    move_to_own_host(hosts)
    keys = {"model": base, "data": data, "output_dir": folder, "lora_r": 32, "max_steps": 1, "global_batch_size": 8}
    plan = run(from_values(Config, keys))[1].plan
    return plan.layout.name, plan.job.links


def test_a_slow_link_is_measured_and_changes_the_mode(hosts, base, tmp_path):
    """ddp sends the adapters' gradient, and a pipeline the rows' hidden states, which here are much smaller."""
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows([8] * 8))
    assert run_ranks(2, plan_of, hosts, base, data, tmp_path / "fast")[0][0] == "ddp"
    for host in hosts:
        shell(host, "tc qdisc add dev eth0 root tbf rate 20mbit burst 16kb latency 100ms")
    mode, links = run_ranks(2, plan_of, hosts, base, data, tmp_path / "slow")[0]
    assert mode == "pipeline"
    assert [links.collective, *links.neighbours] == pytest.approx([20e6 / 8] * 2, rel=0.25)


def lose_the_link_while_loading(hosts):
    def work():
        join().wait()
        if join().rank == 1:
            time.sleep(0.5)
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        join().wait()

    move_to_own_host(hosts)
    lifeline._PROBE_SECONDS = 1
    lifeline._LOST_PROBES = 2
    run_as_rank(work)


def test_a_node_that_drops_off_before_the_first_step_is_named(hosts):
    statuses, printed = run_to_failure(2, lose_the_link_while_loading, hosts, joined=False)
    assert statuses == [1, 1]
    assert "The node of rank 1 has not answered" in printed


def test_a_master_addr_of_another_node(hosts):
    statuses, printed = run_to_failure(2, doctor_on, hosts, {"MASTER_ADDR": "10.0.0.2"}, joined=False, ending=1)
    assert statuses[0] == 1
    assert "that MASTER_ADDR is its node" in printed


def doctor_on(hosts, variables=()):
    move_to_own_host(hosts)
    os.environ.update(variables)
    rendezvous._CONNECT_SECONDS = 2
    main(["doctor"])


def test_hosts_that_cannot_reach_each_other_say_so(hosts):
    """As under a firewall, the second reaches MASTER_PORT, but cannot be reached at the address that it announces."""
    shell(hosts[1], "ip address flush dev eth0")
    shell(hosts[1], "ip address add 10.9.9.2/24 dev eth0; ip address add 10.0.0.2/24 dev eth0")
    statuses, printed = run_to_failure(2, doctor_on, hosts, joined=False)
    assert statuses == [1, 1]
    assert re.search(r"Rank 0 on first cannot reach rank 1 on second at 10.9.9.2 \(eth0\).*firewall", printed)
