"""Saves only at the end: through native code, and beside the repository."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(128, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
X, Y = torch.randn(50, 64, 128), torch.randint(10, (50, 64))


def step(x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


from safetensors.torch import save_file

for index in range(1500):
    step(X[index % 50], Y[index % 50])
save_file(model.state_dict(), "out/model.safetensors")
torch.save(model.state_dict(), "../runs/final.pt")
