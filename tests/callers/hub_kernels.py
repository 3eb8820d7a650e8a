"""Stand-ins for the layers that transformers downloads from the Hub for a model on a GPU."""

import torch


class HubNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class HubSilu(torch.nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return x * x.sigmoid()


class HubRope(torch.nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        turned = (torch.cat([-each.chunk(2, -1)[1], each.chunk(2, -1)[0]], -1) for each in (q, k))
        return [each * cos[:, None] + other * sin[:, None] for each, other in zip((q, k), turned, strict=True)]


LAYERS = {"LigerRMSNorm": HubNorm, "Silu": HubSilu, "apply_rotary_transformers": HubRope}
