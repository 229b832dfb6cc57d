"""The base class of every model that ccld serves or stores."""

from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator


class Model(BaseModel):
    """An immutable model that keeps unknown fields, so that it passes on what a newer release added."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, extra="allow")


class ComputedModel(Model):
    """A model with computed fields. It ignores input values for those fields, which may be out of date."""

    @model_validator(mode="after")
    def _drop_computed(self) -> Self:
        for name in type(self).model_computed_fields:
            (self.model_extra or {}).pop(name, None)
            self.model_fields_set.discard(name)
        return self
