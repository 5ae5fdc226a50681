"""When to hold the set-aside, given the batches that come."""

from dataclasses import dataclass

# Letting go and taking hold again cost about as much as ten pinned batches gain.
PATIENCE_BATCHES = 64


@dataclass
class Follower:
    """It lets go before any batch that would lose, and takes hold again after a long run of the others."""

    calm_batches: int = PATIENCE_BATCHES

    def holds_for(self, is_harmed: bool) -> bool:
        self.calm_batches = 0 if is_harmed else min(self.calm_batches + 1, PATIENCE_BATCHES)
        return self.calm_batches == PATIENCE_BATCHES
