"""Stock Pyro: validation off, hand-written guides, its JIT, vectorised particles, fused Adam."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch._dynamo  # torch's optimisers import this on first use.
from pyro import infer

from . import tasks, work

pyro.enable_validation(False)
SHAPES = {"b": (1, work.HIDDEN), "a": (work.HIDDEN, 1)}


def model(x, y):
    b, a = (
        pyro.sample(name, dist.Normal(x.new_zeros(shape), 1.0).to_event(2))
        for name, shape in SHAPES.items()
    )
    if b.dim() > 2:  # Particles come with an axis for the plate.
        b, a = b.squeeze(-3), a.squeeze(-3)
    with pyro.plate("data", work.ROWS):
        pyro.sample("y", dist.Normal(torch.tanh(x @ b) @ a, 1.0).to_event(1), obs=y)


def _mean_field(starts):
    def guide(*data):
        for name, start in starts.items():
            loc = pyro.param(f"{name}_loc", start)
            log_scale = pyro.param(f"{name}_log_scale", lambda s=start: torch.full_like(s, -4.0))
            pyro.sample(name, dist.Normal(loc, log_scale.exp()).to_event())

    return guide


def _svi(model, starts, loss, particles=1):
    options = {"max_plate_nesting": 1, "vectorize_particles": True, "ignore_jit_warnings": True}
    optimizer = pyro.optim.Adam({"lr": 1e-3, "fused": True})
    return infer.SVI(
        model, _mean_field(starts), optimizer, getattr(infer, loss)(particles, **options)
    )


def _tanh_steps(particles, threads):
    torch.set_num_threads(threads)
    starts = {name: 0.3 * torch.randn(shape) for name, shape in SHAPES.items()}
    svi = _svi(model, starts, "JitTrace_ELBO", particles)
    x, y = map(torch.from_numpy, work.tanh_data())
    return work.repeated(lambda: svi.step(x, y))


def tanh_step(particles, threads):
    return work.step_seconds(_tanh_steps(particles, threads), 500)


def tanh_fit(threads):
    return work.timed(lambda: _tanh_steps(1, threads)(work.FIT_STEPS))[0]


def flow_fit(loss, threads):
    from pyro_bnn.guides import Flow

    torch.set_num_threads(threads)
    x, y = map(torch.from_numpy, work.zero_data())
    guide = Flow.published(model, base="generalized_gamma")
    guide(x, y)
    options = {"max_plate_nesting": 1, "vectorize_particles": True, "ignore_jit_warnings": True}
    optimizer = pyro.optim.Adam({"lr": 1e-3, "fused": True})
    svi = infer.SVI(model, guide, optimizer, getattr(infer, loss)(guide.particles, **options))
    return work.timed(lambda: [svi.step(x, y) for _ in range(work.FIT_STEPS)])[0]


def _chain(seed):
    torch.set_num_threads(1)
    pyro.set_rng_seed(seed)
    kernel = infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True)
    mcmc = infer.MCMC(kernel, work.DRAWS, work.WARMUP, disable_progbar=True)
    mcmc.run(*map(torch.from_numpy, work.tanh_data(np.float64)))
    return [mcmc.get_samples()[name].numpy() for name in SHAPES]


def tanh_nuts():
    """Pyro's own pool leaves a core free, so this one runs the chains."""
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        seconds, chains = work.timed(lambda: list(pool.map(_chain, range(work.CHAINS))))
    return work.effective_draws(*zip(*chains, strict=True)) / seconds


def mlp_step(loss):
    net, batches = work.mlp(), work.image_batches()
    starts = {name: value.detach() for name, value in net.named_parameters()}

    def classifier(x, y):
        weights = {}
        for name, start in starts.items():
            prior = dist.Normal(0.0, start.shape[1] ** -0.5 if start.dim() == 2 else 1.0)
            weights[name] = pyro.sample(name, prior.expand(start.shape).to_event())
        for layer in "024":
            x = torch.nn.functional.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            x = x if layer == "4" else x.relu()
        with pyro.plate("data", work.BATCH), pyro.poutine.scale(scale=work.IMAGES / work.BATCH):
            pyro.sample("y", dist.Categorical(logits=x), obs=y)

    svi = _svi(classifier, starts, loss)
    return work.step_seconds(work.repeated(lambda: svi.step(*next(batches))), 100)


def _program(task):
    """The model, the weights that it starts at, and whether it takes many draws at once."""
    if task.name == "tiny":
        torch.set_num_threads(1)
        starts = {
            n: 0.3 * torch.randn(shape).to(task.device, task.dtype) for n, shape in SHAPES.items()
        }
        return model, starts, True
    net = task.network().requires_grad_(False)
    starts = {name: value.clone() for name, value in net.named_parameters()}
    priors = {
        name: dist.Normal(start.new_zeros(()), 1.0).expand(start.shape).to_event()
        for name, start in starts.items()
    }
    places = {n: (net.get_submodule(n.rpartition(".")[0]), n.rpartition(".")[2]) for n in starts}
    for layer, own in places.values():  # `functional_call` would rule out Pyro's JIT.
        delattr(layer, own)

    def network(x, y):
        for name, (layer, own) in places.items():
            setattr(layer, own, pyro.sample(name, priors[name], infer={"start": starts[name]}))
        out = net(x)
        noise = dist.Categorical(logits=out) if task.classes else dist.Normal(out, 1.0).to_event(1)
        with pyro.plate("data", len(out)), pyro.poutine.scale(scale=task.rows / len(out)):
            pyro.sample("y", noise, obs=y)

    return network, starts, False


def _elbo(loss, particles, vectorised):
    options = {"max_plate_nesting": 1, "ignore_jit_warnings": True}
    return getattr(infer, loss)(particles, vectorize_particles=vectorised, **options)


def svi(task, guide, loss):
    """One fused Adam for all parameters, which is quicker than Pyro's own for each."""
    (program, starts, vectorised), batches = _program(task), task.batches()
    made, particles = _mean_field(starts), 1
    if guide != "mean-field":
        made, particles = tasks.make_guide(guide, program, task)
        program, vectorised = made.model, vectorised and guide in ("flow", "full-covariance")
        batches = cycle([task.data()]) if made.needs_all_rows else batches
    made(*next(batches))
    objective = _elbo(loss, particles, vectorised).differentiable_loss
    objective = made.loss if guide == "tilted" else objective
    parameters = dict(pyro.get_param_store().named_parameters())
    optimizer = torch.optim.Adam(parameters.values(), fused=True)

    def step():
        optimizer.zero_grad()
        objective(program, made, *next(batches)).backward()
        optimizer.step()

    return work.repeated(step)


def nuts(task, jit):
    task = task.for_nuts()
    program, starts, _ = _program(replace(task, rows=task.batch))
    options = {"max_tree_depth": tasks.LEAPFROG_DEPTH, "step_size": tasks.LEAPFROG_SIZE}
    options |= {"adapt_step_size": False, "adapt_mass_matrix": False, "max_plate_nesting": 1}
    options["init_strategy"] = infer.autoguide.init_to_value(values=starts)
    kernel = infer.NUTS(program, jit_compile=jit, ignore_jit_warnings=True, **options)
    kernel.setup(0, *task.data(task.batch))
    potential, calls, state = kernel.potential_fn, [], [kernel.initial_params]
    kernel.potential_fn = lambda point: calls.append(None) or potential(point)

    def run(draws):
        calls.clear()
        for _ in range(draws):
            state[0] = kernel.sample(state[0])
        return len(calls)

    return run


def _traces(task, program, guide, data, vectorised):
    """Those of the guide and the model, for each draw or for all at once."""
    if vectorised:
        program, guide = (pyro.plate("draws", task.draws, dim=-2)(f) for f in (program, guide))
    for _ in range(1 if vectorised else task.draws):
        drawn = pyro.poutine.trace(guide).get_trace(*data)
        yield drawn, pyro.poutine.trace(pyro.poutine.replay(program, drawn)).get_trace(*data)


def predict(task):
    """By replaying the guide, which is quicker than `Predictive`."""
    (program, starts, vectorised), data = _program(task), task.data()
    guide = _mean_field(starts)

    @torch.no_grad()
    def call():
        found = [t.nodes["y"]["fn"] for _, t in _traces(task, program, guide, data, vectorised)]
        means = [each.probs if task.classes else each.mean for each in found]
        return torch.var_mean(means[0] if vectorised else torch.stack(means), 0)

    return work.repeated(call)


def free_energy(task):
    (program, starts, vectorised), data = _program(task), task.data()
    elbo, guide = _elbo("Trace_ELBO", task.draws, vectorised), _mean_field(starts)
    return work.repeated(torch.no_grad()(lambda: elbo.loss(program, guide, *data)))


def to_arviz(task):
    """The groups that ours makes."""
    (program, starts, vectorised), (x, y) = _program(task), task.data()
    guide, join = _mean_field(starts), torch.cat if vectorised else torch.stack

    def groups(drawn, scored):
        site = scored.nodes["y"]
        likelihood = site["fn"].log_prob(y)
        nodes = [(scored.nodes[name], drawn.nodes[name]) for name in starts]
        ratio = sum(p["fn"].log_prob(p["value"]) - q["fn"].log_prob(q["value"]) for p, q in nodes)
        return {
            "posterior": {name: drawn.nodes[name]["value"] for name in starts},
            "posterior_predictive": {"y": site["fn"].sample()},
            "log_likelihood": {"y": likelihood},
            "sample_stats": {"log_weight": ratio.squeeze() + likelihood.sum(-1)},
        }

    @torch.no_grad()
    def call():
        each = [groups(*pair) for pair in _traces(task, program, guide, (x, y), vectorised)]
        found = {g: {n: join([e[g][n] for e in each]) for n in d} for g, d in each[0].items()}
        prior = infer.Predictive(program, num_samples=min(task.draws, 500), parallel=vectorised)
        found["prior"] = prior(x, None)
        found["prior_predictive"] = {"y": found["prior"].pop("y")}
        return work.as_tree({g: {n: v.cpu() for n, v in d.items()} for g, d in found.items()})

    return work.repeated(call)
