"""The kernels of a GPT's step in mixed precision, from its shape alone, for a plan's prediction."""

from collections.abc import Iterator

from pytest_hwbench.layout import Shape
from pytest_hwbench.planning.models import Job, layer_parameters
from pytest_hwbench.records.profile import Kernel

_OPTIMIZER_BYTES = 36
"""For each parameter: clipping, and Adam's reads and writes of four numbers in fp32."""
_LOSS_BYTES = 20
"""For each logit: the softmax in fp32, its gradient, and the casts between."""


def micro_batches(job: Job) -> int:
    return (job.global_batch or 0) // (job.replicas * job.micro_batch) or 1


def step_kernels(job: Job, shape: Shape) -> list[Kernel]:
    """Those of the last stage of a pipeline, without the time in which it idles."""
    passes, layers = micro_batches(job), shape.layers // job.pipeline_parallel
    again = job.recompute == "full"
    repeated = [
        (_forward(job, shape), passes * layers * (1 + again)),
        (_attention(job, shape), passes * layers * (1 + (job.recompute != "none"))),
        (_backward(job, shape), passes * layers),
        (_head(job, shape), passes),
        (_exchanges(job, shape, passes), layers),
    ]
    slices = job.layout.tensor_parallel * job.pipeline_parallel
    updated = job.model.parameters // (job.gpus if job.layout.zero else slices)
    return [
        *(x.model_copy(update={"calls": x.calls * n}) for part, n in repeated for x in part),
        Kernel(kind="elementwise", bytes=_OPTIMIZER_BYTES * updated),
    ]


def _product(batch: int, m: int, n: int, k: int) -> Kernel:
    flops, moved = 2 * batch * m * n * k, 2 * batch * (m * k + k * n + m * n)
    return Kernel(kind="matmul", precision="half", shape=[batch, m, n, k], flops=flops, bytes=moved)


def _gradients(batch: int, m: int, n: int, k: int) -> list[Kernel]:
    return [_product(batch, m, k, n), _product(batch, n, k, m)]


def _tokens(job: Job, shape: Shape) -> int:
    return job.micro_batch * shape.seq_length // job.layout.ulysses


def _linear_maps(job: Job, shape: Shape) -> list[tuple[int, int, int, int]]:
    tokens, whole, part = (
        _tokens(job, shape),
        shape.hidden,
        shape.hidden // job.layout.tensor_parallel,
    )
    widths = (3 * part, whole), (whole, part), (4 * part, whole), (whole, 4 * part)
    return [(1, tokens, n, k) for n, k in widths]


def _forward(job: Job, shape: Shape) -> Iterator[Kernel]:
    state, slices = 2 * _tokens(job, shape) * shape.hidden, job.layout.tensor_parallel
    yield from (_product(*sizes) for sizes in _linear_maps(job, shape))
    yield Kernel(kind="norm", bytes=2 * state, calls=2)
    yield Kernel(kind="elementwise", bytes=3 * state, calls=2)  # The residual sums.
    yield Kernel(kind="elementwise", bytes=8 * state // slices)  # GELU.
    yield from _between_slices(job, state)


def _backward(job: Job, shape: Shape) -> Iterator[Kernel]:
    state, slices = 2 * _tokens(job, shape) * shape.hidden, job.layout.tensor_parallel
    yield from (each for sizes in _linear_maps(job, shape) for each in _gradients(*sizes))
    yield from _attention(job, shape, backward=True)
    yield Kernel(kind="norm backward", bytes=3 * state, calls=2)
    yield Kernel(kind="elementwise", bytes=3 * state, calls=2)
    yield Kernel(kind="elementwise", bytes=12 * state // slices)
    yield Kernel(kind="strided", bytes=6 * state // slices)  # Queries, keys and values are joined.
    yield Kernel(kind="reduction", bytes=9 * state // 4 // slices, calls=4)  # The biases.
    yield Kernel(kind="elementwise", bytes=layer_parameters(shape) // slices, calls=10)
    yield from _between_slices(job, state)


def _between_slices(job: Job, state: int) -> Iterator[Kernel]:
    if (ranks := job.layout.tensor_parallel) > 1:
        yield Kernel(kind="all-reduce", shape=[ranks], bytes=state, calls=2)
    if (ranks := job.layout.ulysses) > 1:
        yield Kernel(kind="collective", shape=[ranks], bytes=state, calls=4)


def _attention(job: Job, shape: Shape, *, backward: bool = False) -> Iterator[Kernel]:
    heads = job.micro_batch * shape.heads // job.layout.group_size
    length, width = shape.seq_length, shape.hidden // shape.heads
    if job.fused_attention:
        yield Kernel(
            kind="flash attention" + " backward" * backward,
            precision="half",
            shape=[heads, length, length // 2, width],
            flops=4 * heads * length**2 * width * (1 + backward),
            bytes=8 * heads * length * width * (1 + backward),
        )
        return
    for sizes in ((heads, length, length, width), (heads, length, width, length)):
        yield from _gradients(*sizes) if backward else [_product(*sizes)]
    yield Kernel(kind="softmax", bytes=(6 if backward else 4) * heads * length**2)
    yield Kernel(kind="elementwise", bytes=5 * heads * length**2)  # Dropout.


def _head(job: Job, shape: Shape) -> Iterator[Kernel]:
    # Trainers pad the vocabulary, so that its products are aligned.
    vocabulary = -(-shape.vocab // job.layout.tensor_parallel // 8) * 8
    sizes = 1, _tokens(job, shape), vocabulary, shape.hidden
    yield from [_product(*sizes), *_gradients(*sizes)]
    yield Kernel(kind="softmax", bytes=_LOSS_BYTES * sizes[1] * vocabulary)


def _exchanges(job: Job, shape: Shape, passes: int) -> Iterator[Kernel]:
    """One layer's, with its share of the embedding."""
    slices, zero = job.layout.tensor_parallel * job.pipeline_parallel, job.layout.zero
    size, ranks = (
        2 * job.model.parameters // shape.layers // job.layout.tensor_parallel,
        job.gpus // slices,
    )
    if ranks > 1 and not zero:
        yield Kernel(kind="overlapped all-reduce", shape=[ranks], bytes=size)
    elif ranks > 1:
        # Gradients are scattered, and weights gathered, once a step or in every pass.
        calls = (2, passes + 1, 3 * passes)[zero - 1]
        yield Kernel(kind="overlapped collective", shape=[ranks], bytes=size, calls=calls)
