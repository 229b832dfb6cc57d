from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Of what is served and stored. It keeps the fields that a later release has added."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, extra="allow")
