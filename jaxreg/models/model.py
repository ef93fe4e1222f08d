"""The documented import path of `Model`."""

from jaxreg.modeling.model import Model as Model
