"""The lists that `NLS` takes for `y`, `known_sd` and `weights`."""

from typing import Any

from jaxreg.binding.spec import ModelSpec
from jaxreg.data.observations import JoinedNames, ResponseLayout
from jaxreg.errors import InputError, format_values
from jaxreg.models.responses.fit import MultiResponseFit
from jaxreg.models.responses.grouped import SeparateMultiResponseBuilder, SeparateMultiResponseFit
from jaxreg.models.responses.problem import MultiResponseProblemBuilder
from jaxreg.models.separate.fit import SeparateFit
from jaxreg.models.separate.mean import SeparateProblemBuilder
from jaxreg.results.fit import Fit
from jaxreg.results.responses.unavailable import check_cov_type


def read_responses(y: Any, known_sd: Any, weights: Any, **unsupported: Any) -> tuple[Any, Any, Any]:
    """Return the three options with each list joined to the name of one flat column.

    The options `unsupported` must be None if several standard deviations are estimated.
    """
    y, columns = JoinedNames.read("y", y), {"known_sd": known_sd, "weights": weights}
    names = getattr(y, "names", (y,))
    if len(names) > 1 and len(set(names)) < len(names):
        raise InputError(f"y lists a response twice: {format_values(names)}.")
    for option, value in columns.items():
        if isinstance(y, JoinedNames) and isinstance(value, list | tuple):
            columns[option] = joined = JoinedNames.read(option, value)
            if len(joined.names) != len(names):
                raise InputError(
                    f"{option} lists {format_values(joined.names)}, but needs one column for each "
                    f"of the responses {format_values(names)}."
                )
    for option, value in unsupported.items():
        if value is not None and estimates_deviations(y, known_sd):
            raise InputError(
                f"{option} is unsupported with several responses whose SDs are estimated, since "
                "its solver assumes one residual scale. Give known_sd."
            )
    return y, columns["known_sd"], columns["weights"]


def estimates_deviations(y: Any, known_sd: Any) -> bool:
    """Return True if there are several responses, each with a standard deviation to estimate."""
    return known_sd is None and len(getattr(y, "names", ())) > 1


def check_components(layout: ResponseLayout | None, cov: str, **unsupported: bool) -> None:
    """Raise an error if data with this `layout` have components, and an option excludes them."""
    if layout is None or layout.component_count == 1:
        return
    check_cov_type(cov)
    for option, is_set in unsupported.items():
        if is_set:
            raise InputError(
                f"{option} is unsupported with several responses or a complex one: it describes "
                "the errors of one real response. Omit it, or fit each response separately; "
                "known_sd= and weights= describe unequal errors."
            )


def apply_responses(spec: ModelSpec, layout: ResponseLayout | None) -> ModelSpec:
    """Return `spec`, with the builder that estimates several standard deviations if needed."""
    if layout is None or not estimates_deviations(layout.response, spec.builder.weighting.known_sd):
        return spec
    is_separate = isinstance(spec.builder, SeparateProblemBuilder)
    builder = (SeparateMultiResponseBuilder if is_separate else MultiResponseProblemBuilder)(
        **vars(spec.builder), response_names=layout.names, response_indices=layout.response_indices
    )
    return ModelSpec(spec.mean, builder, spec.fit_options)


def choose_response_fit_type(y: Any, known_sd: Any, fit_type: type[Fit]) -> type[Fit]:
    """Return `fit_type`, or its counterpart for several estimated standard deviations."""
    if not estimates_deviations(y, known_sd):
        return fit_type
    return SeparateMultiResponseFit if issubclass(fit_type, SeparateFit) else MultiResponseFit
