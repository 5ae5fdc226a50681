"""When to keep the set-aside in force, given the batches that come."""

from dataclasses import dataclass

# Unpinning and pinning again cost about as much as ten pinned batches gain.
REPIN_BATCHES = 64


@dataclass
class PinningHysteresis:
    """Unpins before any batch that pinning would slow, and pins again after a long run of other batches."""

    unharmed_batches: int = REPIN_BATCHES

    def should_pin(self, is_harmed: bool) -> bool:
        self.unharmed_batches = 0 if is_harmed else min(self.unharmed_batches + 1, REPIN_BATCHES)
        return self.unharmed_batches == REPIN_BATCHES
