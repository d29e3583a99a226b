"""The kinds of value that settings take, with the spellings that each accepts."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


class Section(BaseModel):
    """A block of YAML: frozen, closed to unknown keys, and allowed to be empty."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value

    def given(self) -> dict[str, Any]:
        """The settings that the user wrote."""
        return {name: getattr(self, name) for name in self.model_fields_set}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, str) and re.fullmatch(r"-?\d+,[\d,.eE-]+", value.strip()):
        raise ValueError("must be a number with a decimal point and no comma, as in 0.99 or 4_000")
    return value


def either(description: str) -> WrapValidator:
    """Report one error for a union type, instead of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            ours = [e["ctx"]["error"] for e in error.errors() if e["type"] == "value_error"]
            raise ValueError(ours[0] if ours else f"must be {description}") from None

    return WrapValidator(validate)


def _increasing(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    steps = [step for step, _ in points]
    if len(steps) < 2 or steps[0] != 0 or any(a >= b for a, b in pairwise(steps)):
        raise ValueError("must be a schedule of two or more points whose steps rise from 0")
    return points


DURATION = r"([\d.]+) ?([smhd])"


def _seconds(value: Any) -> Any:
    match = re.fullmatch(DURATION, value) if isinstance(value, str) else None
    if match is None:
        return _number(value)
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
Numeric = BeforeValidator(_number)
EmptyIfNull = BeforeValidator(lambda value: {} if value is None else value)

Number = Annotated[float, Numeric]
Count = Annotated[int, Field(gt=0), Numeric]
Natural = Annotated[int, Field(ge=0), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]
Weight = Annotated[float, Field(ge=0), Numeric]
Fraction = Annotated[float, Field(ge=0, le=1), Numeric]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])]
Globs = Annotated[
    Text | Annotated[list[Text], Field(min_length=1)], either("a glob or a list of globs")
]
Arguments = Annotated[dict[str, Any], EmptyIfNull]
Auto = Annotated[Literal["auto"], Lower]
Activation = Annotated[Literal["tanh", "relu", "elu", "swish", "linear"], Lower]
Schedule = Annotated[
    Weight | Annotated[list[tuple[Natural, Weight]], AfterValidator(_increasing)],
    either("a number from 0 up, or a schedule such as [[0, 3e-4], [1_000_000, 0]]"),
]
