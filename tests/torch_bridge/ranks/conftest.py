import contextlib
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

from tests.card import driver


@pytest.fixture(scope="session")
def folder():
    return os.environ["TEST_FOLDER"]


@pytest.fixture(scope="session")
def mesh(folder):
    rank, count = int(os.environ["TEST_RANK"]), int(os.environ["TEST_RANKS"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store-{count}", datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store, patience, count, rank)
    with driver.plugged_in() if driver.IS_AVAILABLE else contextlib.nullcontext():
        yield init_device_mesh("cpu", (count,))
    dist.destroy_process_group()


@pytest.fixture
def rank(mesh):
    return dist.get_rank()
