"""Trains DLRM to predict clicks, and reports its AUC. Under torchrun, each rank holds some of the tables."""

import itertools
import sys
from pathlib import Path

import criteo
import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.utils.data import TensorDataset


def size(table_rows, bottom, top, **training):
    return dict(table_rows=table_rows, bottom=bottom, top=top, **training)


SIZES = {
    "tiny": size(20, [8, 4], [16], steps=30, batch=128, lr=3e-2),
    "quick": size(1000, [64, 16], [128, 64], steps=600, batch=512, lr=1e-2),
    "full": size(500_000, [512, 256, 128], [1024, 1024, 512, 256], steps=2000, batch=16384, lr=1e-3),
}


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


class Tables(nn.Module):
    """This rank's tables. It looks up the whole batch in them, and trades that for its part of it in all."""

    def __init__(self, rows, width, seed):
        super().__init__()
        self.shares = [
            each.tolist() for each in torch.arange(criteo.CATEGORIES).tensor_split(scaffold.ranks())
        ]
        self.own, self.bags = self.shares[scaffold.rank()], nn.ModuleList()
        for table in self.own:
            torch.manual_seed(seed + 1 + table)  # A table starts the same, whichever rank has it.
            self.bags.append(nn.EmbeddingBag(rows, width, mode="sum"))
            nn.init.normal_(self.bags[-1].weight, std=0.05)

    def forward(self, bags):
        found = torch.stack([bag(bags[:, table]) for table, bag in zip(self.own, self.bags, strict=True)], 1)
        ranks = len(self.shares)
        if ranks == 1:
            return found
        if found.requires_grad:
            found.register_hook(lambda gradient: gradient / ranks)  # The mean over ranks, as DDP takes.
        part = len(bags) // ranks
        sent, received = [part * len(self.own)] * ranks, [part * len(share) for share in self.shares]
        found = all_to_all_single_autograd(found.flatten(0, 1), received, sent, dist.group.WORLD)
        return torch.cat([each.unflatten(0, (part, -1)) for each in found.split(received)], 1)


class Interaction(nn.Module):
    """The dense part, of which every rank has a copy."""

    def __init__(self, bottom, top):
        super().__init__()
        features = 1 + criteo.CATEGORIES
        rows, columns = torch.tril_indices(features, features, -1)
        self.register_buffer("pairs", rows * features + columns, persistent=False)
        self.bottom = mlp(criteo.COUNTS, *bottom)
        self.top = mlp(bottom[-1] + len(self.pairs), *top).append(nn.Linear(top[-1], 1))

    def forward(self, counts, embedded):
        dense = self.bottom(counts.clamp(min=0).log1p())
        features = torch.cat([dense[:, None], embedded], 1)
        products = (features @ features.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], 1))[:, 0]


def auc(scores, labels):
    """The chance that a click outscores another sample. A tie counts as a half."""
    clicks, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return below.sum().item() / (2 * len(clicks) * len(others))


def data_sets(options):
    """For training, and the last tenth, which is held out."""
    if options.data:
        columns = criteo.read(options.data, options.table_rows, options.limit)
    else:
        samples = options.limit or min(options.steps * options.batch, 500_000)
        columns = criteo.generate(samples, options.table_rows, options.seed)
    labels = columns[-1]
    cut = len(labels) * 9 // 10
    if len(labels[cut:].unique()) < 2:
        sys.exit(f"AUC needs both labels in the last tenth of the {len(labels)} rows, which is held out.")
    scaffold.say(f"{len(labels):,} rows, of which {labels.mean():.1%} are clicks.")
    return TensorDataset(*(each[:cut] for each in columns)), TensorDataset(*(each[cut:] for each in columns))


def main(argv=None):
    parser = scaffold.new_parser(__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="a file in Criteo's format, which may be gzipped (default: generated clicks)",
    )
    add("--limit", type=scaffold.positive, metavar="ROWS", help="use no more than these")
    options = scaffold.start(parser, SIZES, argv)
    rank, ranks = scaffold.rank(), scaffold.ranks()
    if options.batch % ranks or ranks > criteo.CATEGORIES:
        sys.exit(f"The number of ranks must divide --batch {options.batch}, and be 26 at most.")

    training, held_out = data_sets(options)
    dense = Interaction(options.bottom, options.top).to(options.device)
    tables = Tables(options.table_rows, options.bottom[-1], options.seed).to(options.device)
    forward = scaffold.for_training(dense, options)

    def loss_of(counts, bags, labels):
        logits = forward(counts.chunk(ranks)[rank], tables(bags))
        return F.binary_cross_entropy_with_logits(logits, labels.chunk(ranks)[rank])

    optimizer = torch.optim.Adam([*dense.parameters(), *tables.parameters()])
    loader = scaffold.batches(training, options, part=(0, 1))
    losses = scaffold.train(options, loader, loss_of, optimizer, "samples")

    scores = []
    for first in range(0, len(held_out), options.batch):  # The last batch is filled up from the start.
        counts, bags, _ = held_out[torch.arange(first, first + options.batch) % len(held_out)]
        with torch.no_grad(), scaffold.autocast(options):
            own = dense(counts.chunk(ranks)[rank].to(options.device), tables(bags.to(options.device)))
        parts = [torch.empty_like(own) for _ in range(ranks)] if ranks > 1 else [own]
        if ranks > 1:
            dist.all_gather(parts, own)
        scores += [each.cpu().float() for each in parts]
    score = auc(torch.cat(scores)[: len(held_out)], held_out.tensors[-1])
    scaffold.say(f"AUC on {len(held_out):,} held-out rows: {score:.4f}")
    return dict(losses=losses, auc=score)


if __name__ == "__main__":
    main()
