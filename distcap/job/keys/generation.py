"""The `generation` section of a job."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from distcap.job.keys.fields import PositiveCount, Section, listed


class GenerationKeys(Section):
    max_new_tokens: PositiveCount = 64
    """The most tokens of a response, with the one that ends it."""
    temperature: Annotated[float, Field(ge=0)] = 0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Draw from the fewest likeliest tokens whose probabilities add up to this."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    """A response ends at the token that completes one of these strings."""

    @model_validator(mode="after")
    def _samples_if_asked(self) -> Self:
        if self.top_p < 1 and not self.temperature:
            raise ValueError("top_p would be ignored, since temperature 0 is greedy. Set a temperature")
        return self
