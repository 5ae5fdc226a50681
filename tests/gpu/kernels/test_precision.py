import numpy as np

from gpu.kernels.precision import Math


def test_tf32_weights_are_rounded_to_the_nearest_of_ten_mantissa_bits():
    step = 2.0**-10
    values = np.array([1 + 0.4 * step, 1 + 0.6 * step, -1 - 0.6 * step, np.inf, np.nan])
    np.testing.assert_array_equal(Math.TF32.round_weights(values), [1, 1 + step, -1 - step, np.inf, np.nan])
