"""Some ways in which public scripts work, in small."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn


def as_nanogpt():
    """It samples its own batches, accumulates, and takes RANK for a sign of several GPUs."""
    if int(os.environ.get("RANK", -1)) != -1:
        raise RuntimeError("NCCL needs a GPU")

    class Gpt(nn.Embedding):
        def forward(self, ids, targets):
            return F.cross_entropy(super().forward(ids).flatten(0, 1), targets.flatten())

    model = Gpt(50, 50)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        with torch.no_grad():
            model(*torch.randint(50, (2, 99, 16)))
        for _ in range(2):
            model(*torch.randint(50, (2, 3, 16))).backward()
        optimizer.step()
        optimizer.zero_grad()


def as_word_language_model():
    """Its sequences come first, and it has no optimizer."""

    class Rnn(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(50, 50), nn.GRU(50, 50)

        def forward(self, ids, hidden):
            return self.rnn(self.embed(ids), hidden)[0]

    model, text = Rnn(), torch.randint(50, (8, 5))
    while True:
        model.zero_grad()
        for _ in range(int(sys.argv[2])):
            logits = model(text[:-1], torch.zeros(1, 5, 50))
            F.cross_entropy(logits.flatten(0, 1), text[1:].flatten()).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.5)


def with_an_idle_optimizer():
    """It builds an optimizer, and then updates its weights by hand."""
    model, ids = nn.Embedding(50, 50), torch.randint(50, (6, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        optimizer.zero_grad()
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad


def only_under_torchrun():
    """It reads pairs of token ids from a DataLoader."""
    assert int(os.environ["LOCAL_RANK"]) == 0
    torch.distributed.init_process_group("gloo")
    model, ids = nn.Embedding(50, 50), torch.randint(50, (6000, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids, ids), 6):
        F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        optimizer.step()


globals()[sys.argv[1]]()
