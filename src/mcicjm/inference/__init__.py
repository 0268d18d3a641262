"""The PyMC model, its pre-fit and sampling."""

from mcicjm.runtime import importing

with importing():
    import mcicjm.likelihood  # noqa: F401  It loads PyTensor, which PyMC must not do first.
    from mcicjm.inference import fitting, prior_fit, priors

__all__ = ["fitting", "prior_fit", "priors"]
