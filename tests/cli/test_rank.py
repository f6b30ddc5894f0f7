import json
import os

import torch.distributed as dist

from engine.cli.rank import run_as_rank
from tests.support.ranks import run_ranks


def print_json_beside_a_talkative_gloo(folder):
    output = folder / os.environ["RANK"]
    new_group = dist.new_group
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)

    def new_group_as_in_torch_2_10(**options):
        os.write(1, b"[Gloo] Rank 0 is connected\n")
        return new_group(**options)

    dist.new_group = new_group_as_in_torch_2_10
    run_as_rank(lambda: os.write(1, b'{"fits": true}\n'))
    return output.read_text()


def test_standard_output_has_only_what_the_command_prints(tmp_path):
    assert list(map(json.loads, run_ranks(2, print_json_beside_a_talkative_gloo, tmp_path))) == [{"fits": True}] * 2
