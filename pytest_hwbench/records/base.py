"""What all stored records have in common."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from pytest_hwbench.redaction import redact

Seconds = Annotated[float, Field(ge=1e-9, le=1e9)]
Value = Annotated[float, Field(ge=-1e30, le=1e30)]
Amount = Annotated[float, Field(ge=0, le=1e30)]


class Record(BaseModel):
    """What is stored. It keeps the fields that it doesn't know, and writes them back."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    def redacted(self) -> Self:
        """The record without secrets. Reports are made from this, before they cut or escape it."""
        fields = self.model_dump(mode="json")
        cleaned = redact(fields)
        return self if cleaned == fields else self.model_validate(cleaned)
