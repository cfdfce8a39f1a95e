"""Names that every pytest run needs, kept apart from the code that uses them."""

from typing import Literal

Scale = Literal["small", "full"]
Weights = Literal["seeded", "pretrained"]
