"""Time a single pass beside a plain forward pass and 100 draws, and check pretrained networks.

python -m benchmarks.prediction.speed mlp pretrained
"""

import argparse
from functools import partial

import torch
from torch import nn

import pyro_bnn as bnn

from . import networks
from .report import duration, header, race, row, timed


def single_pass(posterior, x):
    return posterior.predict(x, method="single_pass").probs


def mlp():
    header("MLP", "rows", "plain", "`predict`", "`as_module`", "100 draws", "first call")
    for width, activation in ((400, nn.ReLU), (400, nn.Tanh), (400, nn.GELU), (1024, nn.ReLU)):
        net = networks.mlp(784, width, width, 10, activation=activation)
        model = bnn.BNN(net, bnn.likelihoods.Categorical())
        posterior = bnn.from_moments(model, net, networks.relative_variances(net, 0.3))
        module = posterior.as_module(torch.randn(2, 784))
        for rows in (1, 256):
            x = torch.randn(rows, 784)
            calls = {
                "plain": partial(net, x),
                "predict": partial(single_pass, posterior, x),
                "module": partial(module, x),
            }
            first = timed(calls["predict"])[1]
            with torch.no_grad():
                times = race(calls, rounds=21)
                draws = race({0: partial(posterior.predict, x, draws=100)}, rounds=3)[0]
            row(
                f"784-{width}-{width}-10, {activation.__name__}",
                rows,
                duration(times["plain"]),
                *(against(times[name], times["plain"]) for name in ("predict", "module")),
                f"{duration(draws)}, {draws / times['predict']:,.0f} passes",
                duration(first),
            )


def against(seconds, plain):
    return f"{duration(seconds)}, {seconds / plain:.2f}×"  # noqa: RUF001


def pretrained_networks():
    """Each with its last block, the inputs for some rows, and the larger number of rows."""
    import transformers

    def tokens(vocabulary):
        return lambda rows: {"input_ids": torch.randint(vocabulary, (rows, 64))}

    def pictures(rows):
        return {"pixel_values": torch.randn(rows, 3, 224, 224)}

    name = "distilbert/distilgpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(name)
    yield name, net, net.transformer.h[-1], tokens(net.config.vocab_size), 8
    name = "google/vit-base-patch16-224"
    net = transformers.AutoModelForImageClassification.from_pretrained(name)
    blocks = next(each for each in net.modules() if isinstance(each, nn.ModuleList))
    yield name, net, blocks[-1], pictures, 4
    name = "microsoft/resnet-50"
    net = transformers.AutoModelForImageClassification.from_pretrained(name)
    yield name, net, net.resnet.encoder.stages[-1].layers[-1], pictures, 8
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    net = transformers.LlamaForCausalLM(config)
    yield "Llama, 8 blocks of width 512", net, net.model.layers[-1], tokens(8000), 8


def pretrained():
    columns = "uncertain weights", "error at zero variance", "rows", "plain", "single pass"
    header("network", *columns, "first call")
    for name, net, block, inputs, most in pretrained_networks():
        net.eval().requires_grad_(False)
        block.requires_grad_(True)
        model = bnn.BNN(net, bnn.likelihoods.Categorical(output="logits"))
        x = inputs(1)
        certain = bnn.from_moments(model, net, networks.relative_variances(net, 0.0))
        with torch.no_grad():
            error = (single_pass(certain, x).log() - net(**x).logits.log_softmax(-1)).abs().max()
        posterior = bnn.from_moments(model, net, networks.relative_variances(net, 0.1))
        size = sum(value.numel() for value in block.parameters())
        for rows in (1, most):
            x = inputs(rows)
            calls = {"plain": partial(net, **x), "single": partial(single_pass, posterior, x)}
            first = timed(calls["single"])[1]
            with torch.no_grad():
                times = race(calls, rounds=7)
            cells = duration(times["plain"]), against(times["single"], times["plain"])
            row(name, f"{size:,}", f"{error:.0e}", rows, *cells, duration(first))


if __name__ == "__main__":
    jobs = {"mlp": mlp, "pretrained": pretrained}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for job in parser.parse_args().jobs:
        jobs[job]()
