"""Five samples a batch on each rank, and as many batches a step as Accelerate's config says."""

import torch
from accelerate import Accelerator

accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.ones(1200, 4), batch_size=5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
