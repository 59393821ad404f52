"""One rank of test_fsdp_under_torchrun: a sharded step equals a plain one, and growth is then refused."""

import copy
import sys

import pytest
import torch
from support import images, small_cnn
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import growkit

init_process_group("gloo")
torch.manual_seed(0)
plain, x = growkit.load(sys.argv[1], small_cnn()), images()
sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
for model in (plain, sharded):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).square().mean().backward()
    optimizer.step()
torch.testing.assert_close(sharded[3].weight.full_tensor(), plain[3].weight)
with pytest.raises(growkit.GrowkitError, match="sharded"):
    growkit.expand(sharded, x, 1)
destroy_process_group()
