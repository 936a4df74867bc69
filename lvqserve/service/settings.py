"""The service's settings. Each is an environment variable: `LVQSERVE_` and its name in capitals."""

import difflib
import os
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from lvqserve.errors import LvqError
from lvqserve.images.decoding import MAX_BYTES, MAX_PIXELS
from lvqserve.prediction import Rule
from lvqserve.runtime import Device

PREFIX = "LVQSERVE_"


class ServiceSettings(Rule):
    """The rule is the default for requests. Limits hold for each worker."""

    model: Path | None = None
    device: Device = "auto"
    workers: int = Field(1, ge=1, le=256)
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    max_body_bytes: int = Field(64 * 2**20, ge=1, le=MAX_BYTES)
    """As sent, and again once inflated."""
    max_pixels: int = Field(MAX_PIXELS, ge=1, le=MAX_PIXELS)
    max_batch: PositiveInt = 1024
    """Images in one request."""
    max_requests: PositiveInt = 256
    """Requests in flight. A quarter of them may be heavy: batches, tensors or large images."""
    read_timeout: PositiveFloat = 30
    """Seconds in which a body must arrive."""

    @classmethod
    def from_environment(cls) -> Self:
        names = [name.upper() for name in cls.model_fields]
        values = {}
        for variable, value in os.environ.items():
            name = variable.removeprefix(PREFIX)
            if name == variable:
                continue
            # An empty key is most likely a secret that failed to arrive, so it is an error.
            if name in names and (value or name == "API_KEY"):
                values[name.lower()] = value
            # Kubernetes adds variables with our prefix, so only near misses are refused.
            elif name not in names and (meant := difflib.get_close_matches(name, names, 1, 0.8)):
                raise LvqError(f"{variable} is not a setting: did you mean {PREFIX}{meant[0]}?")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            finding = error.errors()[0]
            name = str(finding["loc"][0]).upper()
            if name == "API_KEY":
                raise LvqError(
                    f"{PREFIX}API_KEY must be printable ASCII without spaces, and not empty"
                ) from None
            raise LvqError(f"{PREFIX}{name}={finding['input']}: {finding['msg']}") from error
