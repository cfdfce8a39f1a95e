"""A Llama-style model: trained, fine-tuned with LoRA, generating, and as a mixture of experts."""

import pytest

from pytest_hwbench.workloads import llama_clm, llama_generation, llama_lora, mixtral_clm


@pytest.mark.hwbench(device="cpu", batch_size={"small": 2, "full": 1})
@pytest.mark.hwbench(device=["v100", "cuda"], precision="fp16", world_size=[1, 8], batch_size=2)
@pytest.mark.hwbench(device=["a100", "h100"], precision="bf16", world_size=[1, 8], batch_size=8)
@pytest.mark.hwbench(device=["trn1", "trn2"], precision="bf16", batch_size=1)
def test_llama(hwbench):
    hwbench(llama_clm)


@pytest.mark.hwbench(device="cpu", batch_size={"small": 2, "full": 1})
@pytest.mark.hwbench(device=["v100", "cuda"], precision="fp16", world_size=[1, 8], batch_size=2)
@pytest.mark.hwbench(device=["a100", "h100"], precision="bf16", world_size=[1, 8], batch_size=8)
@pytest.mark.hwbench(device=["trn1", "trn2"], precision="bf16", batch_size=1)
def test_lora(hwbench):
    hwbench(llama_lora)


@pytest.mark.hwbench(device="cpu", batch_size={"small": 2, "full": 1})
@pytest.mark.hwbench(device=["v100", "cuda"], precision="fp16", batch_size=2)
@pytest.mark.hwbench(device=["a100", "h100"], precision="bf16", world_size=[1, 8], batch_size=8)
def test_experts(hwbench):
    hwbench(mixtral_clm)


@pytest.mark.hwbench(device="cpu", batch_size=1)
@pytest.mark.hwbench(device=["v100", "cuda"], precision="fp16", batch_size=8)
@pytest.mark.hwbench(device=["a100", "h100"], precision="bf16", batch_size=8)
def test_generation(hwbench):
    hwbench(llama_generation)
