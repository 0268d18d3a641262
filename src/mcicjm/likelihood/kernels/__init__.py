"""The compiled primitives under the likelihood, each a PyTensor Op with its own gradient.

Arrays with one entry per case keep the case on their last axis. Arrays over quadrature nodes
have shape (blocks, 8). Ragged arrays are flat, with a ``starts`` vector one longer than the
number of groups. ``bounds`` says what each kernel needs of its arrays.
"""

from mcicjm.likelihood.kernels import bounds
from mcicjm.likelihood.kernels.hazards import (
    linear_integral,
    log_integral,
    node_sum,
    running_integral,
)
from mcicjm.likelihood.kernels.parameters import affine, covariance_root
from mcicjm.likelihood.kernels.products import combine, ragged_dot, ragged_logsumexp, ragged_sum
from mcicjm.likelihood.kernels.recursion import onset_step, two_state
from mcicjm.likelihood.kernels.survival import hermite_rules, log_mean_survival, pack_nodes
from mcicjm.likelihood.kernels.whitening import pack_sites, whiten

__all__ = [
    "affine",
    "bounds",
    "combine",
    "covariance_root",
    "hermite_rules",
    "linear_integral",
    "log_integral",
    "log_mean_survival",
    "node_sum",
    "onset_step",
    "pack_nodes",
    "pack_sites",
    "ragged_dot",
    "ragged_logsumexp",
    "ragged_sum",
    "running_integral",
    "two_state",
    "whiten",
]
