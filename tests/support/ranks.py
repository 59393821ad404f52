"""Run a function on several ranks. They are forked where that is safe, which saves each one the imports."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed


def _rank(rank, count, folder, function, arguments):
    ranks = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
    }
    launcher = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in (ranks | launcher).items()})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), count, rank)
    try:
        torch.save(function(rank, *arguments), folder / f"{rank}.pt")
        distributed.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())


def on_ranks(count, function, *arguments):
    """What `function(rank, *arguments)` returns on each."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_rank, args=(n, count, folder, function, arguments)) for n in range(count)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(240)
            rank.kill()
        errors = [file.read_text() for file in sorted(folder.glob("*.error"), key=os.path.getmtime)]
        assert not errors, errors[0]
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(count)]
