"""Masked passes that share the features they have in common.

In a convolutional net, a mask changes only the features whose receptive field it touches: those it
reaches. Under several masks, a position that at most one of them reaches has a feature known
from the clean or a one-mask image. So each early layer keeps those features as the rows of a table,
and computes new rows only where two masks meet. Nothing is approximated: only rounding differs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from patchwash.certify.local_ops import (
    is_pointwise,
    is_skipped,
    packed_conv,
    window_op,
    window_positions,
)
from patchwash.certify.masks import MaskSet

_MOST_NEW = 0.8  # where a larger share of a layer is new, the ordinary layer is as fast
_MOST_KEPT = 2**27  # values in all tables; the rest of a larger net runs as usual
_ROUND = 32
_CHUNK = 2**19  # values gathered at once, so that they stay in the cache

Rows = Callable[[Tensor, Tensor], Tensor]
"""Computes a layer's features, R x C, given the image and the position of each of R rows."""


class _Table:
    """A layer's distinct features. Row 0 is padding, then come the clean image's P positions."""

    def __init__(self, shape: torch.Size, reach: Tensor, compute: Rows, window: int = 1) -> None:
        self.shape, self.reach, self.compute = shape, reach, compute
        self.chunk = max(256, _CHUNK // (window * shape[0] * _ROUND) * _ROUND)
        self.then: list[Callable[[Tensor], Tensor]] = []
        # Image 0 is the clean one, and image m + 1 has mask m alone.
        own = torch.cat([torch.ones_like(reach[:1]), reach])
        numbers = own.flatten().cumsum(0, dtype=torch.int32).view_as(own)
        self.known = F.pad(numbers.where(own, numbers[0]), (1, 0))
        self.known_rows = own.nonzero(as_tuple=True)
        self.kept = 1 + len(self.known_rows[0])
        # Room for a batch's new rows costs no memory until they are written.
        self.rows = torch.empty(self.kept + 16 * reach.shape[1], shape[0], dtype=torch.float32)
        self.index = self.known  # for each image in hand, the row of padding and of each position

    def load(self) -> None:
        self.index = self.known
        self._fill(1, *self.known_rows)

    def combine(self, sets: Tensor) -> None:
        choices = self.known[sets]
        # A mask's own rows come after the clean ones, so the largest is the one that reaches.
        self.index = choices.amax(1)
        reaching = (choices > self.reach.shape[1]).sum(1, dtype=torch.uint8)
        images, positions = (reaching > 1).nonzero(as_tuple=True)
        end = self.kept + len(images)
        self.index[images, positions] = torch.arange(self.kept, end, dtype=torch.int32)
        if end > len(self.rows):
            self.rows = F.pad(self.rows, (0, 0, 0, 2 * len(images)))
        self._fill(self.kept, images, positions - 1)

    def _fill(self, start: int, images: Tensor, positions: Tensor) -> None:
        wanted = self.rows[start : start + len(images)]
        # oneDNN compiles a kernel for each number of rows, so spare ones round it up.
        images, positions = (F.pad(t, (0, -len(t) % _ROUND)) for t in (images, positions))
        for at in range(0, len(wanted), self.chunk):
            part = slice(at, at + self.chunk)
            rows = self.compute(images[part], positions[part])
            for step in self.then:
                rows = step(rows)
            wanted[part] = rows[: len(wanted) - at]

    def read(self, images: Tensor, positions: Tensor) -> Tensor:
        """Features at positions that count from 1, since 0 is padding."""
        return F.embedding(self.index.take(images * self.index.shape[1] + positions), self.rows)

    def dense(self) -> Tensor:
        features = F.embedding(self.index[:, 1:], self.rows)
        return features.unflatten(1, self.shape[1:]).permute(0, 3, 1, 2)


class SharedFeatures:
    """Runs a traced float32 model on the CPU, for sets of up to `depth` masks of a grid.

    The model must be a private copy. Callers check the result against the real one.
    """

    def __init__(self, model: fx.GraphModule, grid: Tensor, color: Tensor, depth: int) -> None:
        self._depth, self._color = depth, color.flatten()
        self._runner = fx.Interpreter(model)
        source, *nodes = model.graph.nodes
        shape = torch.Size([len(color), *grid.shape[1:]])
        self._tables = {source: _Table(shape, grid.flatten(1), self._pixels)}
        self._constants: dict[fx.Node, Any] = {}
        self._plan(source, nodes, color.expand(1, *shape).clone())
        self._order = list(dict.fromkeys(self._tables.values()))
        self._exits = [node for node in self._tables if set(node.users) - set(self._tables)]

    def load(self, image: Tensor) -> None:
        """Compute the features of a C x H x W image, clean and under each single mask."""
        self._image = image.flatten(1).T.contiguous()
        self._masked = torch.arange(len(self._order[0].known)) > 0
        for table in self._order:
            table.load()

    def __call__(self, sets: Sequence[MaskSet]) -> Tensor:
        """The loaded image's logits under each set of masks."""
        padded = torch.tensor([[*masks, *[-1] * (self._depth - len(masks))] for masks in sets]) + 1
        self._masked = torch.ones(len(sets), dtype=torch.bool)
        for table in self._order:
            table.combine(padded)
        done: dict[fx.Node, Any] = dict.fromkeys(self._tables)
        done.update({node: self._tables[node].dense() for node in self._exits})
        return self._runner.run(initial_env=done, enable_io_processing=False)

    def _pixels(self, images: Tensor, positions: Tensor) -> Tensor:
        """An image's own rows are all under a mask, unless it is the clean image."""
        return torch.where(self._masked[images, None], self._color, self._image[positions])

    def _plan(self, source: fx.Node, nodes: list[fx.Node], sample: Tensor) -> None:
        """Follow one pass, and give a table to each local step that reads only tables."""
        values: dict[fx.Node, Any] = {source: sample}
        versions = {source: sample._version}
        for node in nodes:
            inputs = node.all_input_nodes
            if any(versions[n] != getattr(values[n], "_version", 0) for n in inputs):
                raise NotImplementedError("the model reads a value after changing it in place")
            if node.op == "call_method" and node.target == "view":
                node.target = "reshape"  # tables give channels-last tensors
            values[node] = self._apply(node, values)
            versions[node] = getattr(values[node], "_version", 0)
            variables = [n for n in inputs if n not in self._constants]
            module = self._runner.fetch_attr(str(node.target)) if node.op == "call_module" else None
            if not variables:
                self._constants[node] = values[node]
            elif all(n in self._tables for n in variables) and (
                table := self._table_for(node, module, variables, values)
            ):
                self._tables[node] = table
            elif module is not None and (conv := packed_conv(module, values[inputs[0]])):
                node.op, node.target = "call_function", conv

    def _table_for(
        self,
        node: fx.Node,
        module: nn.Module | None,
        variables: list[fx.Node],
        values: dict[fx.Node, Any],
    ) -> _Table | None:
        output = values[node]
        if not isinstance(output, Tensor) or output.ndim != 4 or output.dtype != torch.float32:
            return None
        if sum(t.kept * t.shape[0] for t in set(self._tables.values())) > _MOST_KEPT:
            return None
        shape, sources = output.shape[1:], [self._tables[n] for n in variables]
        sole_reader = len(variables) == 1 and len(variables[0].users) == 1
        if sole_reader and is_skipped(node, values[variables[0]], output):
            return sources[0]
        if found := window_op(module):
            (source,), (function, padding) = sources, found
            windows = window_positions(module, *source.shape[1:])
            reach = F.pad(source.reach, (1, 0)).T.contiguous()[windows].any(1).T.contiguous()
            if self._share_new(reach) > _MOST_NEW:
                return None

            def slide(images: Tensor, positions: Tensor) -> Tensor:
                source.rows[0] = padding
                return function(source.read(images[:, None], windows[positions]))

            return _Table(shape, reach, slide, windows.shape[1])

        constants = {n: self._constants[n] for n in node.all_input_nodes if n not in variables}
        if (
            not is_pointwise(node, module)
            or any(table.shape[1:] != shape[1:] for table in sources)
            or any(torch.as_tensor(c).shape[-2:].numel() > 1 for c in constants.values())
        ):
            return None

        def pointwise(*rows: Tensor) -> Tensor:
            pixels = {n: r[..., None, None] for n, r in zip(variables, rows, strict=True)}
            return self._apply(node, constants | pixels).flatten(1)

        if sole_reader and shape == sources[0].shape:
            sources[0].then.append(pointwise)  # nothing else needs the rows as they were
            return sources[0]
        reach = torch.stack([table.reach for table in sources]).any(0)
        return _Table(shape, reach, lambda i, p: pointwise(*(t.read(i, p + 1) for t in sources)))

    def _share_new(self, reach: Tensor) -> float:
        """About how often two or more of `depth` random masks reach a position."""
        hit, n = reach.float().mean(0), self._depth
        return float((1 - (1 - hit) ** n - n * hit * (1 - hit) ** (n - 1)).mean())

    def _apply(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        return getattr(self._runner, node.op)(node.target, args, kwargs)
