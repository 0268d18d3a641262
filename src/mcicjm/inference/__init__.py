"""The PyMC model, its pre-fit and sampling."""

from mcicjm.inference.startup import collector_paused

with collector_paused():
    from mcicjm.inference import fitting

__all__ = ["fitting"]
