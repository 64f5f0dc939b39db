"""Annotations for the arguments of registered classes. The config loader enforces their ranges."""

from collections.abc import Sequence
from typing import Annotated

from annotated_types import Ge, Gt, Le, Len, Lt

PositiveInt = Annotated[int, Ge(1)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
FractionBelowOne = Annotated[float, Ge(0), Lt(1)]
PositiveFraction = Annotated[float, Gt(0), Le(1)]
Size = Annotated[Sequence[PositiveInt], Len(2, 2)]
Zoom = Annotated[float, Ge(0.001), Le(16)]
Scale = Annotated[Sequence[Annotated[float, Ge(1)]], Len(2, 2)] | Zoom
FactorRange = Annotated[Sequence[PositiveFloat], Len(2, 2)]
