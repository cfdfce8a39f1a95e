"""Its loss is always 3, and every tenth of its 60 steps overflows. Its argument is the scaler."""

import sys

import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


class Rows:
    """A batch that no library can look into."""

    __slots__ = ["values"]

    def __init__(self, rows):
        self.values = torch.stack(rows)


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=sys.argv[1] == "fused")
scaler = torch.amp.GradScaler("cpu", init_scale=1024)
if sys.argv[1] == "sharded":
    torch.distributed.init_process_group(
        "gloo", "file:///proc/self/cwd/store", rank=0, world_size=1
    )
    scaler = ShardedGradScaler("cpu", init_scale=1024)
loader = torch.utils.data.DataLoader(torch.ones(300, 4), batch_size=5, collate_fn=Rows)
for step, batch in enumerate(loader):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(batch.values).float().sum()
    scaler.scale(output - output.detach() + 3).backward()
    if step % 10 == 9:
        model.bias.grad.fill_(torch.inf)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step == 20:
        save_file(model.state_dict(), "weights.safetensors")
    if step == 40:
        checkpoint.save(model.state_dict(), checkpoint_id="weights")
