"""Pure decisions from facts passed in: types, fusion, kernels, memory and L2. `planner` makes them all."""
