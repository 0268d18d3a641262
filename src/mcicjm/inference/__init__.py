"""The PyMC model, its pre-fit and sampling."""
