"""One training step of leakgauge and of each peer. A step takes a list of examples.

The peers are tuned: length-sorted micro-batches (of 8 records on a CPU, and 8,192 tokens on a GPU), fused
Adam and no dropout.
"""

from dataclasses import replace

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from leakgauge.methods.setup import open_setup
from leakgauge.methods.tuning import checked_gradients
from leakgauge.models.load import choose_device
from leakgauge.options import Tuning
from leakgauge.privacy.mechanism import Mechanism
from leakgauge.privacy.plan import Plan
from leakgauge.training.optimizer import optimizer_for
from leakgauge.training.weights import frozen_in, make_trainable

GPU_TOKENS = 8192


def device():
    """Not a constant: a process that has asked for CUDA cannot fork."""
    return choose_device("auto")


def leakgauge(name, rank, bf16):
    """With `bf16` None, at the default precision."""
    setup = open_setup(Tuning(model=name, precision={None: "auto", False: "fp32", True: "bf16"}[bf16]))
    trainable = make_trainable(setup.load_base(), rank, 0)
    check = checked_gradients(setup, trainable, [], True).check
    total, frozen = trainable.attach_gradient(), frozen_in(trainable, check.precision)

    def step(examples, _=frozen):
        # Rate 1 over the step's own records runs the real mechanism on the peers' batches.
        gradients = checked_gradients(setup, trainable, [[example] for example in examples], True)
        plan = Plan(1, 1, 1, 1, len(examples))
        with gradients.products():
            Mechanism(plan, gradients.sizes).step(gradients, total)
        optimizer_for(plan, trainable.spans, 1e-5).step()

    frozen.__enter__()
    step.check = check
    return step


def peer_model(name, rank, ghost=False, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    if ghost and not rank:
        # Opacus refuses tied weights in ghost mode, and has a ghost rule for Linear but none for Conv1D.
        model.get_output_embeddings().weight = torch.nn.Parameter(
            model.get_output_embeddings().weight.clone()
        )
        for parent in list(model.modules()):
            for attribute, child in parent.named_children():
                if isinstance(child, Conv1D):
                    linear = torch.nn.Linear(child.nx, child.nf)
                    linear.weight.data, linear.bias = child.weight.T.contiguous(), child.bias
                    setattr(parent, attribute, linear)
    model = make_trainable(model.to(device()), rank, 0).model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def padded(examples):
    """Inputs, positions and targets of each micro-batch."""
    examples = sorted(examples, key=lambda example: -len(example.ids))
    size = 8 if device().type == "cpu" else max(GPU_TOKENS // len(examples[0].ids), 1)
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        ids = pad_sequence([torch.tensor(e.ids).long() for e in part], batch_first=True).to(device())
        scored = pad_sequence([torch.tensor(e.scored) for e in part], batch_first=True).to(device())
        positions = torch.arange(ids.shape[1] - 1, device=device()).repeat(len(ids), 1)
        yield ids[:, :-1].contiguous(), positions, ids.masked_fill(~scored, -100)[:, 1:]


def record_mean(logits, targets):
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    return (losses.sum(1) / (targets >= 0).sum(1)).mean()


def backward(model, batch, bf16, criterion=record_mean):
    with torch.autocast(device().type, torch.bfloat16, bf16):
        loss = criterion(model(input_ids=batch[0], position_ids=batch[1], use_cache=False).logits, batch[2])
    loss.backward()


def ordinary(name, rank, bf16):
    model, optimizer = peer_model(name, rank)

    def step(examples):
        for batch in padded(examples):
            backward(model, batch, bf16)
        optimizer.step()
        optimizer.zero_grad()

    return step


def opacus_hooks(name, rank, bf16, mode="hooks", noise=1, clip=1, batch_size=32):
    from opacus import PrivacyEngine

    model, optimizer = peer_model(name, rank, mode == "ghost")
    model, optimizer, *extra = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=torch.utils.data.DataLoader(torch.zeros(8 * batch_size, 1, 1), batch_size),
        noise_multiplier=noise,
        max_grad_norm=clip,
        grad_sample_mode=mode,
    )

    def ghost_loss(logits, targets):
        return extra[0](logits.flatten(0, 1), targets.flatten(), shape=logits.shape)

    def step(examples):
        batches = list(padded(examples))
        for batch in batches:
            backward(model, batch, bf16, ghost_loss if mode == "ghost" else record_mean)
            optimizer.signal_skip_step(batch is not batches[-1])  # what its BatchMemoryManager does
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    step.model, step.optimizer = model, optimizer
    return step


def opacus_ghost(name, rank, bf16):
    return opacus_hooks(name, rank, bf16, "ghost")


def opake(name, rank, bf16):
    from opake.dpsgd.clipping import clipped_grad
    from opake.dpsgd.noise import gaussian_noise
    from opake.patches import apply_model_patches, apply_runtime_patches
    from opake.random import key

    apply_runtime_patches()
    model, optimizer = peer_model(name, rank)
    apply_model_patches(model)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def loss(own, ids, positions, targets):
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
        with torch.autocast(device().type, torch.bfloat16, bf16):
            return record_mean(torch.func.functional_call(model, own, (), inputs).logits, targets[None])

    gradient, clipping = clipped_grad(loss, clipping_norm=1.0, batch_argnums=(1, 2, 3), normalize_by=32)
    add_noise, state = gaussian_noise(noise_multiplier=1.0, key=key(0))

    def step(examples):
        nonlocal state
        own, total = {name: weight.detach() for name, weight in weights.items()}, {}
        for batch in padded(examples):
            clipped, _ = gradient(own, *batch, state=clipping)
            total = {n: total[n].add_(g) if total else g for n, g in clipped.pytree.items()}
        noised, state = add_noise(replace(clipped, pytree=total), state)
        for name, weight in weights.items():
            weight.grad = noised.pytree[name]
        optimizer.step()
        optimizer.zero_grad()

    return step
