"""The differentiable functions under PyTorch's autograd, compiler and autocast."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from masks import entries

from gpuflow import linalg

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
BAND = {"pattern": "band", "before": 5, "after": 0}
MASKS = [
    None,
    BAND,
    [{"causal": True}, {"pattern": "lengths", "array": np.array([[3], [19]])}],
    np.random.default_rng(0).random((19, 19)) < 0.4,
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def drawn(request):
    torch.manual_seed(0)

    def draw(*shapes, dtype=torch.float64):
        return [
            torch.randn(x, dtype=dtype, device=request.param, requires_grad=True) for x in shapes
        ]

    return draw


def gradcheck(function, arguments):
    assert torch.autograd.gradcheck(function, arguments, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_differentiable_in_every_tensor(drawn, mask):
    arguments = drawn((2, 4, 19, 6), (2, 19, 6), (2, 2, 19, 3), (), (4, 1, 19), (4,))
    gradcheck(lambda q, k, v, *others: linalg.attention(q, k, v, mask, *others), arguments)
    with torch.no_grad():
        q, k, v, scale, bias, alibi = arguments
        checked = linalg.attention(q, k, v, mask, float(scale), bias, alibi)
    torch.testing.assert_close(linalg.attention(q, k, v, mask, scale, bias, alibi), checked)


@pytest.mark.parametrize("mask", MASKS)
def test_plain_attention_is_differentiable_whether_or_not_it_is_traced(drawn, mask):
    def call(q, k, v):
        return linalg.attention(q, k, v, mask)

    stacks = drawn((2, 4, 19, 6), (2, 19, 6), (2, 2, 19, 6))
    gradcheck(call, stacks)
    others = [x + 1 for x in stacks]
    torch.testing.assert_close(make_fx(call)(*stacks)(*others), call(*others))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_scores_and_their_product_with_values_are_differentiable(drawn, layout, softmax):
    def both(q, k, v, scale):
        options = {"transpose_b": True, "layout": layout}
        work = linalg.work_list(q, k, MASKS[2], b_mask=BAND, **options)
        return linalg.masked_matmul(
            linalg.masked_matmul(q, k, work, scale=scale, softmax=softmax), v
        )

    gradcheck(both, drawn((2, 1, 19, 6), (19, 6), (3, 19, 4), ()))


def test_a_complex_product_is_differentiable(drawn):
    gradcheck(
        lambda a, b: linalg.masked_matmul(a, b, BAND),
        drawn((19, 3), (2, 3, 19), dtype=torch.cdouble),
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.cdouble])
def test_values_are_differentiable(drawn, dtype):
    a, b = drawn((2, 4, 4), (4, 6), dtype=dtype)
    gradcheck(lambda x: linalg.svdvals(x, rank=3), [b])
    gradcheck(lambda x: linalg.eigvalsh(x + x.mH), [a])
    gradcheck(lambda x, y: linalg.eigvalsh(x + x.mH, y @ y.mH, 2), [a, b])
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(linalg.svdvals(b).sum(), b, create_graph=True)


def test_the_operators_keep_their_promises(drawn):
    from gpuflow.linalg.training import attention, operands, products, spectra  # noqa: F401

    q, k, v, bias = drawn((2, 2, 19, 8), (1, 19, 8), (1, 19, 8), (19, 19), dtype=torch.float32)
    (text, arrays), ours = operands.encoded(MASKS[2]), torch.ops.gpuflow
    torch.library.opcheck(ours.attention, (q, k, v, bias, None, arrays, text, 0.3))
    torch.library.opcheck(ours.attention, (q, k, v, None, None, arrays, text, 0.3))
    text, arrays = operands.encoded(MASKS[2], None, None)
    torch.library.opcheck(ours.masked_matmul, (q, k, arrays, text, None, None, True, 0.5, True))
    torch.library.opcheck(ours.svd, (q, None, "raise"))
    torch.library.opcheck(ours.eigh, ((bias + bias.T).detach().requires_grad_(), None, 3, "raise"))


def test_a_compiled_model_is_one_graph_and_sees_each_new_mask(drawn):
    def model(q, k, lengths):
        mask = [BAND, {"pattern": "lengths", "array": lengths}]
        scores = linalg.masked_matmul(q, k, mask, transpose_b=True, softmax=True)
        return (linalg.attention(q, k, k, mask) * (scores @ k)).sum() + linalg.svdvals(k).sum()

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    stacks = drawn((2, 2, 19, 8), (2, 1, 19, 8))
    for lengths in torch.tensor([[[3], [19]], [[12], [1]]]):
        found, wanted = (
            torch.autograd.grad(f(*stacks, lengths), stacks) for f in (compiled, model)
        )
        torch.testing.assert_close(found, wanted)


def test_autocast_chooses_the_type(drawn):
    q, k = drawn((2, 19, 64), (2, 19, 64), dtype=torch.float32)
    with torch.autocast(q.device.type, torch.bfloat16):
        found = linalg.attention(q, k, k, BAND), linalg.masked_matmul(q, k, BAND, transpose_b=True)
    assert [x.dtype for x in found] == [torch.bfloat16] * 2
    kept = torch.as_tensor(entries(BAND, (19, 19)).copy(), device=q.device)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, k, kept), q @ k.mT * kept
    ours, theirs = (torch.autograd.grad(x.sum() + y.sum(), q) for x, y in (found, wanted))
    torch.testing.assert_close(ours, theirs, atol=0.3, rtol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_step_runs_on_the_callers_stream_and_does_not_wait(dtype):
    q = torch.randn(2, 2, 256, 64, device="cuda", dtype=dtype, requires_grad=True)

    def step():
        x = 2 * q
        y = (
            linalg.attention(x, x, x, BAND).sum()
            + linalg.masked_matmul(x, x, BAND, transpose_b=True).sum()
        )
        return torch.autograd.grad(y, q)

    wanted = step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
        torch.cuda._sleep(2 * 10**9)
        found = step()
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(found, wanted)


def test_the_examples_loss_follows_that_of_pytorchs_attention(drawn):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_transformer.py"))
    ours, theirs = example["compare"](4, drawn(())[0].device.type)
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
