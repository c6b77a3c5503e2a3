"""Saves and resumes GPU tensors, and prints what came of it as JSON. Usage: checkpoints.py restored|resumed"""

import json
import sys

import torch

from stallwatch.trainer_hooks import Checkpointer


def restored():
    """Save a model and load it into another. Weights are made on the CPU, so no kernel has to compute."""
    saved, loaded = (torch.nn.Linear(8, 8).cuda() for _ in range(2))
    checkpoints = Checkpointer("saved", model=saved, every=1)
    checkpoints.resume()
    expected, before = saved.weight.tolist(), loaded.weight.tolist()
    checkpoints.step()
    checkpoints.resume()  # waits for the save
    step = Checkpointer("saved", model=loaded).resume()
    found = {"step": step, "device": loaded.weight.device.type, "weights": loaded.weight.tolist()}
    return {"saved": expected, "before": before, "found": found}


def train(folder, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())
    checkpoints = Checkpointer(folder, model=model, optimizer=optimizer, every=3)
    for _ in range(first := checkpoints.resume(), steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device="cuda")).square().sum().backward()
        optimizer.step()
        checkpoints.step()
    result = {"first_step": first, "weights": model.weight.tolist()}
    checkpoints.resume()  # waits for the last save
    return result


def resumed():
    train("broken", 4)
    return {"resumed": train("broken", 8), "unbroken": train("unbroken", 8)}


print(json.dumps({"restored": restored, "resumed": resumed}[sys.argv[1]]()))
