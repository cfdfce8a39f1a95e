import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwbench import Layout, Shape
from pytest_hwbench.planning.models import NAMED, Job, Model, estimate, least_bytes_per_device


@pytest.mark.parametrize("batch", [1, 32])
def test_a_real_gpt_holds_more_than_the_bound(batch):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = Shape(layers=2, hidden=64, heads=4, seq_length=16, vocab=100)
    config = GPT2Config(n_layer=2, n_embd=64, n_head=4, n_positions=16, vocab_size=100)
    model = GPT2LMHeadModel(config)
    assert model.num_parameters() == Model.of(shape).parameters
    optimizer = torch.optim.Adam(model.parameters())
    tokens, saved = torch.randint(100, (batch, 16)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    states = [*model.parameters(), *(x for s in optimizer.state.values() for x in s.values())]

    def size(tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    held = max(size(states + saved), size(states + [p.grad for p in model.parameters()]))
    assert held / 5 < least_bytes_per_device(shape, Layout(), 1, batch, "fp32") < held


@given(
    shape=st.sampled_from([shape for shape in NAMED.values() if shape.heads % 4 == 0]),
    zero=st.integers(0, 3),
    group=st.sampled_from(
        [
            {},
            {"ulysses": 4, "engine": "deepspeed"},
            {"tensor_parallel": 2},
            {"tensor_parallel": 4, "sequence_parallel": True},
        ]
    ),
    checkpointing=st.booleans(),
    world=st.sampled_from([4, 64]),
    batch=st.integers(1, 64),
)
def test_the_bound_is_below_the_estimate(shape, zero, group, checkpointing, world, batch):
    layout = Layout(zero=zero, checkpointing=checkpointing, **group)
    job = Job(
        model=Model.of(shape),
        gpus=world,
        layout=layout,
        micro_batch=batch,
        recompute="full" if checkpointing else "none",
        fused_attention=True,
    )
    assert least_bytes_per_device(shape, layout, world, batch, "fp16") < estimate(job).total


def test_the_bound_rules_out_what_sharding_would_allow():
    plain, sharded = (
        least_bytes_per_device(NAMED["gpt6_7b"], Layout(zero=zero), 8, 1, "bf16") for zero in (0, 3)
    )
    assert sharded < 40 * 2**30 < 80 * 2**30 < plain
