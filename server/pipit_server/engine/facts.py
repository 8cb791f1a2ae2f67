"""What is known only once a model is on its device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Facts:
    device: str
    dtype: str
    max_running: int

    @property
    def promises(self) -> tuple[object, ...]:
        """What a second load must give again, for requests to go on where they were."""
        return self.device, self.dtype
