"""Other processes, forked from a server that has imported Lightning, which takes seconds."""

import multiprocessing
import os

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pdp_lightning._hosts.lightning.callback"])


def run_apart(function, *arguments, environments=({},)):
    """One process for each environment, all at once. Returns their exit codes."""
    processes = [
        CONTEXT.Process(target=_call, args=(function, arguments, dict(os.environ) | environment))
        for environment in environments
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _call(function, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)  # As in the tests' own process, or sums would round differently.
    function(*arguments)
