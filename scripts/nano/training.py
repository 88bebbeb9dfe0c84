"""Training: Muon for the matrices and Adam for the rest, through quantised weights, with a step in one CUDA graph."""

import functools
import itertools
import logging
from collections.abc import Callable

import torch

from scripts.nano.checkpoint import Tensors
from scripts.nano.student import Student, round_fp8

logger = logging.getLogger(__name__)

MUON_RATE, ADAM_RATE = 0.012, 0.02
DECAY = 0.05  # of matrices
WARM_UP, COOL_DOWN = 0.02, 0.6  # shares of the steps
HEAD_SCALE = 1 / 16  # the head is the embedding at this scale, so that what is learned of copying holds for every token


class Trainer:
    """A step is thousands of tiny kernels, so all weights lie in one buffer, in which like matrices are neighbours."""

    def __init__(self, student: Student, weights: Tensors) -> None:
        self._student = student

        def kind(name: str) -> tuple[str, tuple[int, ...]]:
            """How it is stored, and its shape if Muon trains it."""
            if ".experts." in name:
                return "fp4", tuple(weights[name].shape[1:])
            is_fp8 = name in student.fp8_names
            return "fp8" if is_fp8 else "plain", tuple(weights[name].shape) if is_fp8 and "embed" not in name else ()

        self._names = sorted((name for name in weights if name != "head"), key=kind)
        self._shapes = [weights[name].shape for name in self._names]
        self._master = torch.cat([weights[name].float().flatten() for name in self._names])
        self._served, self._mean, self._variance = (torch.zeros_like(self._master) for _ in range(3))
        self._adam_rates = torch.cat([_adam_rates(name, weights[name].shape) for name in self._names])
        self._groups, start = [], 0
        for (storage, shape), names in itertools.groupby(self._names, kind):
            stop = start + sum(weights[name].numel() for name in names)
            self._groups.append((storage, shape, slice(start, stop)))
            start = stop
        self._leaves = {name: part.detach().requires_grad_() for name, part in self._named(self._served).items()}
        self._rate, self._steps, self._figures = torch.zeros(()), torch.zeros(()), torch.zeros(3)

    def train(self, batches: torch.Tensor) -> Tensors:
        """Takes a step for each of `batches` [steps, rows, tokens], and returns the weights, unquantised."""
        rows = batches[0].long()
        step = functools.partial(self._step, rows)
        run = self._captured(step) if rows.is_cuda else step
        for number, batch in enumerate(batches, 1):
            done = (number - 0.5) / len(batches)
            rows.copy_(batch)
            self._rate.fill_(min(done / WARM_UP, 1, (1 - done) / COOL_DOWN))
            run()
            if number % 100 == 0:
                figures = (self._figures / 100).tolist()
                logger.info("step %d: loss %.4f, wrong tokens %.4f, wrong drafts %.4f", number, *figures)
                self._figures.zero_()
        return _with_head(self._named(self._master))

    def _captured(self, step: Callable[[], None]) -> Callable[[], None]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # at a rate of 0, to set the libraries up
        with torch.cuda.graph(graph, stream=stream):
            step()
        return graph.replay

    def _named(self, buffer: torch.Tensor) -> Tensors:
        parts = buffer.split([shape.numel() for shape in self._shapes])
        return {name: part.view(shape) for name, part, shape in zip(self._names, parts, self._shapes)}

    def _step(self, rows: torch.Tensor) -> None:
        rounding = {"fp4": _round_fp4, "fp8": round_fp8, "plain": torch.clone}
        for storage, _, span in self._groups:
            self._served[span] = rounding[storage](self._master[span])
        self._student.weights = _with_head(self._leaves)
        loss, figures = self._student.loss(rows)
        gradients = torch.autograd.grad(loss, list(self._leaves.values()), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients]).nan_to_num(0, 0, 0)
        self._update(gradient / gradient.norm().clamp_min(0.5))
        self._figures += figures

    def _update(self, gradient: torch.Tensor) -> None:
        self._steps += 1
        self._mean.lerp_(gradient, 0.1)
        self._variance.lerp_(gradient.square(), self._steps.reciprocal().clamp_min(0.01))
        change = self._adam_rates * self._mean / (self._variance.sqrt() + 1e-10)
        ahead = self._mean.lerp(gradient, 0.1)
        for _, shape, span in self._groups:
            if shape:
                direction = _orthogonalised(ahead[span].view(-1, *shape)).flatten() * max(1, shape[0] / shape[1]) ** 0.5
                change[span] = MUON_RATE * (direction + DECAY * self._master[span])
        self._master -= self._rate * change


def _with_head(weights: Tensors) -> Tensors:
    return weights | {"head": weights["embed"] * HEAD_SCALE}


def _adam_rates(name: str, shape: torch.Size) -> torch.Tensor:
    """In proportion to the size that the values start at."""
    size = 1 if name.endswith("embed") else 0.5 if len(shape) == 1 else shape[-1] ** -0.5
    return torch.full((shape.numel(),), ADAM_RATE * size)


def _power_of_two(values: torch.Tensor, round_up: bool) -> torch.Tensor:
    return ((values.view(torch.int32) + round_up * (2**23 - 1)) & -(2**23)).view(torch.float32)


def _round_fp4(values: torch.Tensor) -> torch.Tensor:
    blocks = values.view(-1, 32)
    scale = _power_of_two(blocks.abs().amax(1, keepdim=True) / 6, round_up=True)
    spacing = _power_of_two(blocks.abs().maximum(scale), round_up=False) / 2
    return ((blocks / spacing).round() * spacing).flatten()


def _orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz steps, which bring every singular value of [count, rows, columns] near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).transpose(1, 2)
    x: torch.Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-20)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
