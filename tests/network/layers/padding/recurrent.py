"""Small hand-written networks of sequences, and rows for them."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

LENGTHS = [9, 4, 6, 3, 9, 7]


class Network(nn.Module):
    """Parts by name. Subclasses say what forward takes."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


class Recurrent(Network):
    """It runs backwards too, so padding would change every position."""

    def __init__(self, **embedding):
        gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)
        super().__init__(words=nn.Embedding(20, 4, **embedding), gru=gru)

    def forward(self, ids):
        return self.gru(self.words(ids))[0]


class Told(Recurrent):
    def forward(self, ids, attention_mask=None, lengths=None, mask=None, valid=None):
        return super().forward(ids)


def texts(lengths=LENGTHS):
    rows = [torch.randint(1, 20, (length,)) for length in lengths]
    return rows, pad_sequence(rows, batch_first=True)


def means(function, rows):
    return torch.stack([function(row[None])[0].mean(dim=0) for row in rows])


def masked_mean(tensor, real):
    return (tensor * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
