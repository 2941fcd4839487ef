"""The sparse weights that a training starts from, by ADMM as in Boža (2024), arXiv 2401.02938.

SparseGPT decides each input once. Here a fit of the layer's outputs and a pruned copy of that fit
take turns, and are drawn together ever more strongly, so that each decision can be revised.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdp_lightning._compress.one_shot import OneShot

_DAMPING = 0.01
_PULLS = (0.1, 0.3, 1.0, 3.0)
_TURNS_PER_PULL, _RAMP_TURNS = 6, 12


@dataclass(kw_only=True)
class ADMM(OneShot):
    """For single weights. Under N:M, its lead over SparseGPT hardly outlasts the training."""

    patterns = ()

    def observe(self, inputs: Tensor) -> Tensor:
        return inputs.T @ inputs

    def solve(self, weight: Tensor, observed: Tensor, zeros: int) -> Tensor:
        # With all inputs of one size, a weight's magnitude is what Wanda ranks by.
        norms = observed.diagonal().sqrt()
        norms.clamp_min_(1e-3 * norms.mean() + 1e-12)  # Or an idle input could get a huge weight.
        hessian = observed.div_(norms).div_(norms[:, None])
        hessian.diagonal().add_(_DAMPING)
        fit = weight * norms
        wanted, disagreement, turn = fit @ hessian, torch.zeros_like(fit), 0
        for pull in _PULLS:
            inverse = _inverse(hessian, pull)
            for _ in range(_TURNS_PER_PULL):
                turn += 1
                proposal = fit + disagreement / pull
                count = round(zeros * (1 - max(0, 1 - turn / _RAMP_TURNS) ** 3))
                sparse = proposal.masked_fill(self.lowest(proposal.abs(), count), 0)
                disagreement = pull * (proposal - sparse)
                fit = (wanted + pull * sparse - disagreement) @ inverse
        return sparse / norms


def _inverse(hessian: Tensor, shift: float) -> Tensor:
    shifted = hessian.clone()
    shifted.diagonal().add_(shift)
    return torch.cholesky_inverse(torch.linalg.cholesky(shifted))
