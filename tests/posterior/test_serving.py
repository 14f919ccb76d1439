"""`as_module`, and the pretrained-network scenarios on tiny transformers."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import transformers
from cases import mlp, quick_fit, regression, run_python
from gaussians import around
from torch import nn
from torch.testing import assert_close

import pyro_bnn as bnn

SINGLE = {"method": "single_pass"}
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.filterwarnings("error:No complete tensor")
def test_the_module_survives_export_and_runs_without_the_package(tmp_path):
    net = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3)),
    )
    x = torch.randn(7, 1, 6, 6)
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Categorical()), x, torch.arange(7) % 3)
    module, expected = fit.as_module(), fit.predict(x, **SINGLE).probs
    assert_close(module(x[:1])["probs"], expected[:1])
    exported = torch.export.export(module, (x[:4],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(exported, tmp_path / "served.pt2")
    torch.save([module, x, expected], tmp_path / "module.pt")
    code = f"""
import sys
sys.modules["pyro_bnn"] = sys.modules["pyro"] = None
import torch
module, x, expected = torch.load({str(tmp_path / "module.pt")!r}, weights_only=False)
for each in (module, torch.export.load({str(tmp_path / "served.pt2")!r}).module()):
    print(torch.allclose(each(x)["probs"], expected, atol=1e-5))
"""
    assert run_python(code).split() == ["True", "True"]
    for buffer in module.buffers():
        buffer.zero_()
    assert_close(fit.predict(x[:5], **SINGLE).probs, expected[:5])


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_plain_model_is_served_for_any_number_of_rows(covariance):
    def model(x, group, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2, 3]).to_event(2))
        levels = pyro.sample("levels", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x @ w).tanh().sum(1) + levels[group], noise), obs=y)

    x = torch.randn(20, 2), torch.arange(20) % 3
    fit = quick_fit(model, x, torch.randn(20))
    module, prediction = (
        fit.as_module(covariance=covariance),
        fit.predict(x, covariance=covariance, **SINGLE),
    )
    for rows in (1, 20):
        found = module(x=x[0][:rows], group=x[1][:rows])
        assert_close(found, {name: getattr(prediction, name)[:rows] for name in found})
    assert found.keys() == {"mean", "variance", "epistemic", "aleatoric"}


def test_one_row_is_example_enough_but_a_branch_on_the_inputs_is_refused():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.isfinite().all() else x.nan_to_num())

    with pytest.raises(ValueError, match="Python reads values of the inputs"):
        around(Branching(2, 1), 0.1).as_module(torch.randn(3, 2))
    fit, x = around(mlp(2, 1), 0.1), torch.randn(3, 2)
    with pytest.raises(ValueError, match="needs an example"):
        fit.as_module()
    assert_close(fit.as_module(x[:1])(x)["variance"], fit.predict(x, **SINGLE).variance)


def text(rows=3):
    mask = torch.arange(6) < torch.tensor([6, 4, 3] * rows)[:rows, None]
    return {"input_ids": torch.randint(40, (rows, 6)), "attention_mask": mask.long()}


def gpt2():
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 8, "vocab_size": 40}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), "transformer.h.1", text()


def llama():
    config = transformers.LlamaConfig(
        **SMALL, num_hidden_layers=2, num_key_value_heads=1, vocab_size=40
    )
    return transformers.LlamaForCausalLM(config), "model.layers.1", text()


def vit():
    config = transformers.ViTConfig(**SMALL, num_hidden_layers=2, image_size=8, patch_size=2)
    return (
        transformers.ViTForImageClassification(config),
        ".1.",
        {"pixel_values": torch.randn(3, 3, 8, 8) + 1},
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 64], depths=[1, 1])
    return (
        transformers.ResNetForImageClassification(config),
        "stages.1",
        {"pixel_values": torch.randn(3, 3, 32, 32)},
    )


@pytest.mark.parametrize("make", [gpt2, llama, vit, resnet])
def test_pretrained_architectures_with_an_uncertain_last_block(make):
    net, block, x = make()
    for name, value in net.eval().named_parameters():
        value.requires_grad_(block in name)
    likelihood = bnn.likelihoods.Gaussian(1.0, output="logits")
    certain = around(net, 0.0, likelihood).predict(x, **SINGLE)
    assert_close(certain.mean, net(**x).logits.detach())
    assert certain.epistemic.max() < 1e-20
    fit = around(net, 0.05, likelihood)
    ratios = fit.predict(x, **SINGLE).epistemic / fit.predict(x, draws=200, seed=0).epistemic
    assert 0.65 < ratios.median() < 1.5


def test_laplace_on_a_block_behind_frozen_attention_is_quiet(capfd):
    net, block, x = gpt2()
    model = bnn.BNN(net, bnn.likelihoods.Categorical(output="logits"))
    fit = bnn.laplace(model, x, x["input_ids"], subset=block + ".mlp")
    assert torch.equal(fit.predict(x).probs.argmax(-1), net.eval()(**x).logits.argmax(-1))
    assert "performance drop" not in capfd.readouterr().err


def test_padding_and_later_tokens_change_nothing_and_one_module_serves_any_mask():
    net, _, x = llama()
    fit = around(net, 0.3, bnn.likelihoods.Categorical(output="logits"))
    padded = fit.predict(x, **SINGLE).probs
    short = {name: value[:, :3] for name, value in x.items()}
    assert_close(fit.predict(short, **SINGLE).probs, padded[:, :3])
    unpadded = x | {"attention_mask": torch.ones(3, 6, dtype=torch.long)}
    module = fit.as_module(unpadded)
    assert_close(module(**x)["probs"], padded)
    assert_close(module(**unpadded)["probs"], fit.predict(unpadded, **SINGLE).probs)


def test_a_transformer_with_keyword_inputs_is_lifted_fitted_and_predicted():
    class Asking(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask):
            assert (self.device.type, self.dtype) == ("cpu", torch.float64)
            return super().forward(input_ids, attention_mask)

    config = transformers.BertConfig(
        **SMALL, num_hidden_layers=1, vocab_size=40, max_position_embeddings=8
    )
    net, x, y = Asking(config).double().eval(), text(6), torch.arange(6) % 2
    with pytest.raises(TypeError, match=r"\['logits'\].*output="):
        quick_fit(bnn.BNN(net, bnn.likelihoods.Categorical()), x, y)
    model = bnn.BNN(net, bnn.likelihoods.Categorical(output="logits"))
    guide = quick_fit(model, x, y, steps=2)
    assert_close(
        guide.predict(x, **SINGLE).probs,
        guide.predict(x, draws=50, seed=0).probs,
        rtol=0,
        atol=0.02,
    )
    logits = net(**x).logits.detach()
    fit = bnn.laplace(model, x, y, subset="last_layer")
    assert list(fit.sample(1)) == ["classifier.weight", "classifier.bias"]
    assert_close(fit.predict(x).probs, fit.predict(x, **SINGLE).probs)
    assert torch.equal(bnn.laplace(model, x, y).predict(x).probs.argmax(1), logits.argmax(1))


def test_a_scale_of_another_method_is_not_dropped_in_silence():
    x, y = torch.randn(20, 2), torch.randn(20)
    fit = bnn.laplace(regression(), x, y).calibrate(x, y, method="linearised")
    with pytest.raises(ValueError, match="calibration is for another method"):
        fit.as_module()
