"""Classes that the stored pickles name. They must keep this module's name, and their behaviour."""

import torch
from torch import nn


class TextEncoder(nn.Module):
    """A one-block transformer that takes what a tokenizer returns."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.positions = nn.Parameter(torch.randn(10, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        tokens = self.embedding(input_ids) + self.positions[: input_ids.shape[1]]
        context, _ = self.attention(tokens, tokens, tokens, key_padding_mask=attention_mask == 0)
        return self.head(self.norm(tokens + context)[:, 0])


class Perceptron(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.hidden = nn.Linear(4, width)
        self.relu = nn.ReLU()
        self.head = nn.Linear(width, 3)

    def forward(self, X):
        return self.head(self.relu(self.hidden(X)))
