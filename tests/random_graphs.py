"""Random convolutional graphs that branch, join and change layout, to meet the passes in any order."""

import numpy as np

from tests.onnx_models import Builder


class _Grower:
    """Each step makes a value from one of the last few. A value is its name and its [C, H, W]."""

    def __init__(self, seed):
        self.b = Builder(seed=seed)
        self.random = self.b.random
        dims = (self.pick(1, 3, 8, 16), self.pick(4, 5, 6), self.pick(3, 4, 6))
        self.values = [(self.b.input("N", *dims), dims)]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def partner(self, dims, axes=(0, 1, 2)):
        return self.pick(*[v for v in self.values if all(v[1][axis] == dims[axis] for axis in axes)])

    def conv(self, x, c, h, w):
        groups = self.pick(1, 1, c, 2 - c % 2)
        k = c if groups == c > 1 else groups * self.pick(3, 4, 8, 8, 16)
        size, stride = self.pick(1, 1, 3), self.pick(1, 1, 1, 2)
        weight = self.b.normal(k, c // groups, size, size) / np.sqrt(c // groups * size * size)
        y = self.b.Conv(
            x, weight, self.b.normal(k) / 4, group=groups, strides=[1, stride], pads=[size // 2] * 4
        )
        return y, (k, h, -(-w // stride))

    def transposed(self, x, c, h, w):
        size = self.pick(2, 4)
        weight = self.b.normal(c, 8, size, 1) / np.sqrt(c)
        return self.b.ConvTranspose(x, weight, strides=[2, 1], pads=[size // 4, 0] * 2), (8, 2 * h, w)

    def activation(self, x, *dims):
        b = self.b
        make = self.pick(
            b.Relu, b.Tanh, b.HardSwish, b.LeakyRelu, b.Identity, lambda x: b.Mul(x, b.Sigmoid(x)),
            lambda x: b.norm(x, dims[0]), lambda x: b.PRelu(x, b.normal(dims[0], 1, 1)),
            lambda x: b.Sub(b.normal(dims[2]), x), lambda x: b.Softmax(x, axis=self.pick(1, 2, 3)),
        )  # fmt: skip
        return make(x), dims

    def combine(self, x, *dims):
        return self.pick(self.b.Add, self.b.Add, self.b.Sub, self.b.Mul, self.b.Max)(
            x, self.partner(dims)[0]
        ), dims

    def excite(self, x, c, h, w):
        b = self.b
        gate = b.Sigmoid(b.conv(b.Relu(b.conv(b.GlobalAveragePool(x), c, 4, 1)), 4, c, 1))
        return b.Mul(x, gate), (c, h, w)

    def concat(self, x, *dims):
        axis = self.pick(0, 0, 0, 1, 2)
        parts = [(x, dims), *(self.partner(dims, {0, 1, 2} - {axis}) for _ in range(self.pick(1, 2)))]
        joined = (*dims[:axis], sum(part[1][axis] for part in parts), *dims[axis + 1 :])
        return self.b.Concat(*(name for name, _ in parts), axis=axis + 1), joined

    def split(self, x, c, h, w):
        if c % 2:
            return self.b.Slice(x, *map(np.array, ([-1], [-99], [3], [-2]))), (c, h, -(-w // 2))
        first, second = self.b.Split(x, axis=1, outputs=2)
        self.values.append((first, (c // 2, h, w)))
        return second, (c // 2, h, w)

    def rearrange(self, x, c, h, w):
        if self.pick(True, False):
            order = self.random.permutation(3)
            return self.b.Transpose(x, perm=[0, *(order + 1)]), tuple(int((c, h, w)[axis]) for axis in order)
        dims = self.pick((c, w, h), (c * h, 1, w), (c, h * w, 1))
        return self.b.Reshape(x, np.array([0, *dims])), dims

    def resample(self, x, c, h, w):
        b = self.b
        return self.pick(
            lambda: (
                b.Resize(x, "", np.array([1.0, 1, 1, 2]), mode=self.pick("nearest", "linear")),
                (c, h, 2 * w),
            ),
            lambda: (
                b.Pad(x, np.array([0, 0, 1, 0, 0, 0, 0, 1]), mode=self.pick("edge", "constant")),
                (c, h + 1, w + 1),
            ),
            lambda: (self.pick(b.MaxPool, b.AveragePool)(x, kernel_shape=[3, 3], pads=[1] * 4), (c, h, w)),
            lambda: (b.Gather(x, self.random.integers(-c, c, 8), axis=1), (8, h, w)),
        )()

    def reduce(self, x, *dims):
        reduced = self.pick(self.b.ReduceMean, self.b.ReduceMax, self.b.ReduceL2)(
            x, axes=self.pick([1], [2, 3], [3])
        )
        return self.b.Add(x, reduced), dims

    def dense(self, x, c, h, w):
        return self.b.Add(self.b.MatMul(x, self.b.normal(w, 4) / np.sqrt(w)), self.b.normal(4)), (c, h, 4)


def random_graph(seed, steps=12):
    """Its outputs are the values that nothing reads, and one other."""
    g = _Grower(seed)
    moves = [g.conv] * 5 + [g.activation] * 4 + [g.combine, g.concat, g.split] * 2
    moves += [g.transposed, g.excite, g.rearrange, g.resample, g.reduce, g.dense]
    while len(g.values) <= steps:
        small = [value for value in g.values if np.prod(value[1]) <= 2000]
        x, dims = g.pick(small[-1], small[-1], *small[-4:])
        g.values.append(g.pick(*moves)(x, *dims))
    read = {name for node in g.b.nodes for name in node.input}
    ends = [name for name, _ in g.values if name not in read]
    return g.b.model(*dict.fromkeys([*ends, g.pick(*g.values[1:])[0]]))
