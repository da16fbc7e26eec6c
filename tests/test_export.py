"""Exported programs load without their source, and run elsewhere."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import assert_matches, moved, needs_libtpu
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.table.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, *, scale, shift):
        self.calls.add_(1)
        x = self.table(tokens) * scale + torch.arange(3) + shift
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return {"logits": self.head(x), "calls": self.calls * torch.tensor([1.0, 2.0]), "nothing": None}


TOKENS, OPTIONS = torch.tensor([[0, 4, 2]]), {"scale": 2, "shift": torch.ones(3)}


@pytest.fixture
def model(tmp_path):
    model = Model().requires_grad_(False)
    torch.tpu.export(torch.export.export(model, (TOKENS,), OPTIONS), tmp_path)
    return model


def call(loaded, tokens=TOKENS, **options):
    return loaded(tokens.to("tpu"), **moved(OPTIONS | options, "tpu"))


@needs_libtpu
def test_a_loaded_program_keeps_its_structure_and_its_buffers(model, tmp_path):
    loaded = torch.tpu.load_exported(tmp_path)
    with torch.tpu.verify("v6e:2x2"):
        for shift in (torch.ones(3), -9 * torch.ones(3)):
            assert_matches(call(loaded, shift=shift), model(TOKENS, scale=2, shift=shift))
    assert loaded.weights["calls"].item() == 2


def test_jax_gets_the_same_numbers(model, tmp_path, run):
    script = f"""
        import json, jax, numpy, safetensors.numpy
        from jax.extend.backend import get_backend
        folder = {str(tmp_path)!r}
        manifest = json.load(open(folder + "/manifest.json"))
        weights = safetensors.numpy.load_file(folder + "/weights.safetensors")
        inputs = [numpy.array({TOKENS.tolist()}), None, numpy.ones(3, "float32")]
        arguments = [weights[a["name"]] if "name" in a else inputs[a["index"]] for a in manifest["arguments"]]
        program = get_backend().compile_and_load(open(folder + "/program.mlir").read(), jax.devices()[:1])
        results = program.execute([jax.device_put(each) for each in arguments])
        print([x.tolist() for x, entry in zip(results, manifest["results"]) if entry["kind"] == "output"])
    """
    printed = run(script, prelude="", JAX_PLATFORMS="cpu", JAX_ENABLE_X64=1).stdout
    assert_matches(
        [torch.tensor(each) for each in json.loads(printed)], list(model(TOKENS, **OPTIONS).values())[:2]
    )


def test_version_1_loads_without_its_source():
    loaded = torch.tpu.load_exported(Path(__file__).parent / "exported_version_1")
    table, bias = torch.arange(15.0).view(5, 3) / 10, torch.arange(5.0)
    expected = (table[TOKENS] * 2 + torch.arange(3) + 1).sin() @ table.T + bias
    assert_matches(call(loaded), {"logits": expected, "calls": torch.tensor([1.0, 2]), "nothing": None})


def test_random_numbers_follow_the_generator(tmp_path):
    x = torch.ones(99, device="tpu")
    torch.tpu.export(torch.export.export(nn.Dropout(), (x,)), tmp_path)
    loaded, draws = torch.tpu.load_exported(tmp_path), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        draws.append(loaded(x).tolist())
    assert draws[0] == draws[2] != draws[1]
    assert set(draws[0]) == {0, 2}


def test_wrong_calls(model, tmp_path):
    loaded = torch.tpu.load_exported(tmp_path)
    with pytest.raises(RuntimeError, match="takes tensor<1x3xi64>, but got tensor<3xi64>"):
        call(loaded, TOKENS[0])
    with pytest.raises(ValueError, match="was 2 at export"):
        call(loaded, scale=3)
    with pytest.raises(TypeError, match=r"takes .*kwargs\['scale'\]"):
        loaded(TOKENS.to("tpu"))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        call(loaded, TOKENS + 1)["logits"].cpu()


def test_damaged_and_newer_exports(model, tmp_path_factory, tmp_path):
    def load_with(name, change):
        folder = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        (folder / name).write_bytes(change((folder / name).read_bytes()))
        return torch.tpu.load_exported(folder)

    for name in ("manifest.json", "weights.safetensors", "program.mlir"):
        with pytest.raises(ValueError, match=r"damaged|never closed"):
            load_with(name, lambda data: data[: len(data) // 2])
    with pytest.raises(ValueError, match="newer torch-systolic"):
        load_with("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 2'))


def test_what_cannot_be_exported_is_named_with_its_line(tmp_path):
    class Selecting(nn.Module):
        def forward(self, x):
            return x.nonzero()

    with pytest.raises(NotImplementedError, match=r"(?s)on the host.*nonzero.*test_export.py:\d+"):
        torch.tpu.export(torch.export.export(Selecting(), (torch.ones(2),)), tmp_path)
    assert not list(tmp_path.iterdir())


def test_inputs_are_matched_by_key_and_kept_apart_from_buffers(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("x", torch.zeros(1))

        def forward(self, x, pair):
            return self.x.add_(1) + x + pair["a"] - pair["b"]

    x, a, b = (torch.tensor([value], device="tpu") for value in (10.0, 500.0, 200.0))
    torch.tpu.export(torch.export.export(Counting().to("tpu"), (x, {"a": a, "b": b})), tmp_path)
    loaded = torch.tpu.load_exported(tmp_path)
    assert [loaded(x, {"b": b, "a": a}).item() for _ in range(2)] == [311, 312]
    assert x.item() == 10
    with pytest.raises(TypeError, match="but got"):
        loaded(x, {"a": a, "c": b})
