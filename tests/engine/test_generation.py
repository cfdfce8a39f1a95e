import pytest
import torch

from pytest_hwbench import Case
from pytest_hwbench.tasks.generation import _greedy
from pytest_hwbench.workloads import llama_clm, llama_generation, llama_lora, mixtral_clm


def test_decoding_with_the_cache_gives_what_transformers_generates():
    torch.manual_seed(0)
    generation = llama_generation(Case(batch_size=2))
    model, prompts = generation.model.eval(), next(iter(generation.prompts))["input_ids"]
    for parameter in model.parameters():  # Small tied weights would only repeat the last token.
        torch.nn.init.normal_(parameter, std=0.3)
    tokens, state, ours = prompts, None, []
    with torch.no_grad():
        for _ in range(6):
            tokens, state = _greedy(model, tokens, state)
            ours.append(tokens)
    model.set_attn_implementation("eager")
    theirs = model.generate(prompts, min_new_tokens=6, max_new_tokens=6, do_sample=False)
    assert torch.equal(torch.cat(ours, 1), theirs[:, -6:])


@pytest.mark.parametrize("factory", [llama_clm, llama_lora, mixtral_clm])
def test_the_flops_are_those_that_torch_counts(factory):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    training = factory(Case(batch_size=2))
    batch = next(iter(training.batches))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        training.loss(training.model, batch).backward()
    assert training.flops(batch) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_experts_compute_what_transformers_own_loop_does():
    training = mixtral_clm(Case(batch_size=2))
    model, batch = training.model.eval(), next(iter(training.batches))
    ours = torch.autograd.grad(training.loss(model, batch), list(model.parameters()))
    model.set_experts_implementation("eager")
    theirs = torch.autograd.grad(training.loss(model, batch), list(model.parameters()))
    torch.testing.assert_close(ours, theirs)


def test_the_first_token_and_the_later_ones_are_timed_apart(project):
    project.write(
        "test_generating.py",
        """
        import itertools, time
        import pytest
        from pytest_hwbench import Generation

        def sleeper(case, new_tokens):
            import torch

            def next_token(model, tokens, state):
                time.sleep(0.002 if state else 0.1)
                return tokens[:, -1:], True

            prompts = itertools.repeat(torch.zeros(3, 5, dtype=torch.long))
            return Generation(
                model=torch.nn.Linear(1, 1), prompts=prompts, new_tokens=new_tokens,
                next_token=next_token,
            )

        @pytest.mark.parametrize("new_tokens", [4, 0])
        @pytest.mark.hwbench()
        def test_it(hwbench, new_tokens):
            hwbench(sleeper, new_tokens=new_tokens)
        """,
    )
    project.quick().assert_outcomes(passed=1, failed=1)
    timed, refused = project.cases
    values = {name: metric["value"] for name, metric in timed["metrics"].items()}
    assert 0.002 <= values["token_seconds_p50"] < 0.05 < 0.1 <= values["seconds_to_first_token"]
    assert values["token_seconds_p99"] >= values["token_seconds_p50"]
    assert values["tokens_per_second"] == pytest.approx(4 * values["samples_per_second"])
    assert "new_tokens must be from 2" in refused["error"]
