"""The FP8 recipe once more, in PyTorch and on transformers' model. Its scales are those of one example a pack."""

import torch
from torch.nn.functional import silu

JOINED = {
    "linear_attn": [["in_proj_qkv", "in_proj_z"], ["out_proj"]],
    "self_attn": [["q_proj", "k_proj", "v_proj"], ["o_proj"]],
}


def rounded(x, maximum=None):
    maximum = (x.abs().max() if maximum is None else maximum).clamp(min=1e-18)
    # `448 / maximum` would round twice, and so break the ties of bf16 weights the other way.
    multiplier = torch.tensor(448.0) / maximum
    return (x * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (maximum / 448)


def rounded_in_blocks(x):
    return torch.cat([rounded(block, block.abs().amax(-1, keepdim=True)) for block in x.split(128, -1)], -1)


def product_gradients(d_out, x, weight):
    d_out = rounded(d_out)
    return d_out @ rounded(weight), d_out.flatten(0, -2).T @ rounded(x).flatten(0, -2)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(context, d_out):
        return product_gradients(d_out, *context.saved_tensors)


class SwigluAndDown(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up, weight):
        context.save_for_backward(rounded_in_blocks(gate), rounded_in_blocks(up), weight)
        return rounded(silu(gate) * up) @ rounded(weight).T

    @staticmethod
    def backward(context, d_out):
        gate, up, weight = context.saved_tensors
        with torch.enable_grad():
            inputs = [gate.detach().requires_grad_(), up.detach().requires_grad_()]
            hidden = silu(inputs[0]) * inputs[1]
        d_hidden, d_weight = product_gradients(d_out, hidden.detach(), weight)
        return *torch.autograd.grad(hidden, inputs, d_hidden), d_weight


def joined_product(x, modules):
    out = Product.apply(x, torch.cat([module.weight for module in modules]))
    return out.split([module.out_features for module in modules], -1)


def join(modules):
    """Whichever module is called first computes for all of them."""
    waiting = {}

    def forward(module, x):
        if module not in waiting:
            waiting.update(zip(modules, joined_product(x, modules), strict=True))
        return waiting.pop(module)

    for module in modules:
        module.forward = lambda x, module=module: forward(module, x)


def use_fp8(model):
    for layer in model.model.layers:
        for block, groups in JOINED.items():
            for names in groups if hasattr(layer, block) else []:
                join([getattr(getattr(layer, block), name) for name in names])
        layer.mlp.forward = lambda x, mlp=layer.mlp: SwigluAndDown.apply(
            *joined_product(x, [mlp.gate_proj, mlp.up_proj]), mlp.down_proj.weight
        )
    return model
