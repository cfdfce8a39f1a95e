"""ZeRO, which steps its optimizer once for each parameter group. Five samples a step on a rank."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
model = torch.nn.Linear(4, 1)
groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
config = {"train_micro_batch_size_per_gpu": 5, "zero_optimization": {"stage": 1}}
torch.distributed.init_process_group("gloo")
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
for batch in torch.utils.data.DataLoader(torch.ones(300, 4), batch_size=5):
    engine.backward(engine(batch).square().mean())
    engine.step()
