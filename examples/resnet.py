"""Classifies images with a pretrained ResNet, or trains one. Under torchrun, training uses DDP."""

import json
import re
import sys
import time
from pathlib import Path

import pictures
import scaffold
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import nn


def size(layer_type, stem, widths, depths, **training):
    config = dict(layer_type=layer_type, embedding_size=stem, hidden_sizes=widths, depths=depths)
    return dict(config=config, **training)


SIZES = {
    "tiny": size("basic", 8, [16], [1], side=16, steps=30, batch=32, lr=2e-2),
    "quick": size("basic", 16, [16, 32, 64], [2, 2, 2], side=32, steps=300, batch=32, lr=5e-3),
    "full": size(  # ResNet-50.
        "bottleneck", 64, [256, 512, 1024, 2048], [3, 4, 6, 3], side=224, steps=5000, batch=256, lr=1e-3
    ),
}
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # ImageNet's.


class Unit(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride=1):
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.normalization(self.convolution(x))


class Block(nn.Module):
    def __init__(self, kind, inputs, outputs, stride):
        super().__init__()
        if kind == "basic":
            units = [Unit(inputs, outputs, 3, stride), Unit(outputs, outputs, 3)]
        else:
            narrow = outputs // 4
            units = [Unit(inputs, narrow, 1), Unit(narrow, narrow, 3, stride), Unit(narrow, outputs, 1)]
        self.layer = nn.ModuleList(units)
        self.shortcut = Unit(inputs, outputs, 1, stride) if inputs != outputs or stride > 1 else nn.Identity()

    def forward(self, x):
        y = x
        for unit in self.layer[:-1]:
            y = F.relu(unit(y))
        return F.relu(self.layer[-1](y) + self.shortcut(x))


class ResNet(nn.Module):
    """`config` has the keys of the hub's config.json."""

    def __init__(self, config):
        super().__init__()
        width = config["embedding_size"]
        self.stem, self.stages = Unit(3, width, 7, 2), nn.Sequential()
        for outputs, depth in zip(config["hidden_sizes"], config["depths"], strict=True):
            blocks = [Block(config["layer_type"], width, outputs, 2 if self.stages else 1)]
            blocks += [Block(config["layer_type"], outputs, outputs, 1) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            width = outputs
        self.classifier = nn.Linear(width, len(config["id2label"]))

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1)
        return self.classifier(self.stages(x).mean((2, 3)))


def load(name):
    """A model such as microsoft/resnet-50, or a folder that `--save` wrote."""

    def renamed(key):
        key = key.replace("resnet.embedder.embedder", "stem").replace("classifier.1", "classifier")
        return re.sub(r"resnet\.encoder\.(stages\.\d+)\.layers", r"\1", key)

    files = ["config.json", "model.safetensors"]
    try:
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
        config, weights = json.loads((folder / files[0]).read_bytes()), load_file(folder / files[1])
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name} from a folder or the model hub: {str(error).splitlines()[0]}")
    if config.get("model_type") != "resnet":
        sys.exit(f"{name} is not a ResNet in the format of microsoft/resnet-50.")
    model = ResNet(config)
    model.load_state_dict({renamed(key): value for key, value in weights.items()})
    return model, config


def photo(file, side):
    return (pictures.read(file, side, margin=1 / 16) - MEAN) / DEVIATION


def digit(pixels, side):
    return (F.interpolate(pixels[None, None] / 16, side, mode="bilinear")[0] - MEAN) / DEVIATION


class Labelled:
    """Batches of images and labels, from pairs of a label and what `image_of` makes an image from."""

    def __init__(self, pairs, image_of, side):
        self.pairs, self.image_of, self.side = pairs, image_of, side

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, indices):
        labels, sources = zip(*(self.pairs[index] for index in indices), strict=True)
        return torch.stack([self.image_of(each, self.side) for each in sources]), torch.tensor(labels)


def data_sets(options):
    """The classes' names, the images for training, and the fifth that is held out."""
    if options.data:
        classes = {each.name: pictures.files_in(each) for each in sorted(options.data.glob("[!.]*/"))}
        names, image_of = [name for name, files in classes.items() if files], photo
        if len(names) < 2:
            sys.exit(f"{options.data} must have a folder of images for each of two classes or more.")
        pairs = [(label, file) for label, name in enumerate(names) for file in classes[name]]
    else:
        from sklearn.datasets import load_digits

        digits, names, image_of = load_digits(), list("0123456789"), digit
        pairs = list(zip(digits.target.tolist(), torch.tensor(digits.images).float(), strict=True))
    kept = [pair for index, pair in enumerate(pairs) if index % 5]
    return names, Labelled(kept, image_of, options.side), Labelled(pairs[::5], image_of, options.side)


def train(options):
    names, training, held_out = data_sets(options)
    config = dict(options.config, model_type="resnet", id2label=dict(enumerate(names)), side=options.side)
    if options.save:
        scaffold.make_folder(options.save)
    model = ResNet(config).to(options.device)
    forward = scaffold.for_training(model, options)

    def loss_of(images, labels):
        return F.cross_entropy(forward(images), labels)

    loader = scaffold.batches(training, options, workers=options.workers)
    losses = scaffold.train(options, loader, loss_of, torch.optim.AdamW(model.parameters()), "images")

    right = [logits.argmax(1) == labels for logits, labels in scaffold.predictions(model, held_out, options)]
    accuracy = torch.cat(right).float().mean().item()
    scaffold.say(f"Accuracy on {len(held_out)} held-out images: {accuracy:.1%}")
    if options.save and scaffold.rank() == 0:
        (options.save / "config.json").write_text(json.dumps(config))
        save_file(model.state_dict(), options.save / "model.safetensors")
    return dict(losses=losses, accuracy=accuracy)


@torch.no_grad()
def classify(options):
    model, config = load(options.model)
    model, found = model.to(options.device, options.dtype).eval(), []
    model = torch.compile(model) if options.compile else model
    began = time.perf_counter()
    for file in options.classify:
        image = photo(file, config.get("side", 224)).to(options.device, options.dtype)
        odds, labels = model(image[None])[0].cpu().float().softmax(0).sort(descending=True)
        found.append(
            {config["id2label"][str(i.item())]: p.item() for p, i in zip(odds[:5], labels, strict=False)}
        )
        print(file, *(f"{chance:7.1%}  {name}" for name, chance in found[-1].items()), sep="\n")
    scaffold.report(options, len(found), "images", time.perf_counter() - began)
    return dict(classes=found)


def main(argv=None):
    parser = scaffold.new_parser(__doc__)
    add = parser.add_argument
    add("--classify", type=Path, nargs="+", metavar="IMAGE", help="classify these, and do not train")
    add("--model", default="microsoft/resnet-50", help="for --classify: a hub name or a folder")
    add("--data", type=Path, help="a folder with a folder for each class (default: scikit-learn's digits)")
    add("--workers", type=int, default=0, help="processes that load images")
    add("--save", type=Path, metavar="FOLDER")
    options = scaffold.start(parser, SIZES, argv)
    return classify(options) if options.classify else train(options)


if __name__ == "__main__":
    main()
