"""Trains a small transformer with block-sparse attention on a made-up task.

Every position must name the first token of its own window of 64, and the last token of the whole
sequence. The `fixed` pattern keeps both: the window, and every fourth block of 16.

    python examples/train_transformer.py

It trains the same model twice, with gpuflow's attention and with PyTorch's, and prints both losses.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import gpuflow

LENGTH, WINDOW, TOKENS, HEADS, HEAD_SIZE, BATCH = 256, 64, 16, 2, 64, 16
WIDTH = HEADS * HEAD_SIZE
FIXED = {"pattern": "fixed", "block": 16, "local": 4, "global": 1}
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.into_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.into_heads(x).unflatten(2, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(self.attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Transformer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(
            Layer(attention), Layer(attention), nn.Linear(WIDTH, 2 * TOKENS)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.tokens(tokens) + self.places.weight)


def train(attention: Attention, steps: int, device: str) -> list[float]:
    """The loss at each step. On a GPU it computes in bfloat16."""
    torch.manual_seed(0)
    model = Transformer(attention).to(device)
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    places = torch.arange(LENGTH, device=device)
    sources = torch.stack([places // WINDOW * WINDOW, torch.full_like(places, LENGTH - 1)], dim=1)
    for _ in range(steps):
        tokens = torch.randint(TOKENS, (BATCH, LENGTH), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            guesses = model(tokens).reshape(-1, TOKENS)
            loss = nn.functional.cross_entropy(guesses, tokens[:, sources].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def compare(steps: int, device: str) -> tuple[list[float], list[float]]:
    rows = torch.arange(LENGTH, device=device)[:, None]
    kept = (rows // WINDOW == rows.T // WINDOW) | (rows.T % WINDOW >= WINDOW - 16)
    sparse = partial(gpuflow.linalg.attention, mask=FIXED)
    dense = partial(nn.functional.scaled_dot_product_attention, attn_mask=kept)
    return train(sparse, steps, device), train(dense, steps, device)


if __name__ == "__main__":
    ours, theirs = compare(200, "cuda" if torch.cuda.is_available() else "cpu")
    print("step  gpuflow  PyTorch")
    for step in range(0, len(ours), 20):
        print(f"{step:4}  {ours[step]:7.4f}  {theirs[step]:7.4f}")
