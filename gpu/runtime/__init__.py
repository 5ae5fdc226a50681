"""Running programs: execution contexts, loaded models, and the executor that launches each batch."""
