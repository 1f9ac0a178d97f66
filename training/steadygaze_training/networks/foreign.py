"""Any PyTorch classifier, left whole. Its feature map is read through a hook."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steadygaze_training.graphs.grid import Layer, choose_layer, feature_maps
from steadygaze_training.graphs.scores import SMALLEST_PROBABILITY, are_probabilities
from steadygaze_training.networks.base import BaseNetwork, Colour, Look, weighted_cells

Scores = Literal["logits", "squashed", "probabilities"]
"""`squashed` scores come straight from a softmax or a sigmoid, whose input is read in their place."""


class _LastSquashing(TorchFunctionMode):
    """Remembers the last softmax or sigmoid: a sure network's probabilities have lost both its margin and gradient."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in ("softmax", "log_softmax", "sigmoid"):
            self.before, self.after = args[0], result
        return result


def _tensors(output: Any) -> Iterator[Tensor]:
    """Those in a module's output, with any that is called `logits` first."""
    if isinstance(output, Mapping):
        output = [output[key] for key in sorted(output, key=lambda key: key != "logits")]
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, tuple | list):
        for part in output:
            yield from _tensors(part)


def _with_gradient(output: Any) -> Any:
    """A layer's output, with its first tensor tracked by autograd. It is a copy, as a ReLU may work in place."""
    if isinstance(output, Tensor) and output.is_floating_point() and not output.requires_grad:
        return output.detach().requires_grad_().clone()
    return (_with_gradient(output[0]), *output[1:]) if type(output) is tuple and output else output


class ForeignNetwork(BaseNetwork):
    """`layer` names the module whose output Grad-CAM reads, and `output` numbers the one that holds the scores."""

    def __init__(
        self, model: nn.Module, *, mean: Colour, std: Colour, bgr: bool, layer: str | None, scores: Scores, output: int
    ) -> None:
        super().__init__(mean, std)
        self.model, self.bgr, self.layer, self.scores, self.output = model, bgr, layer, scores, output
        # This lets a transformers ViT take the purified view at its own, smaller size.
        accepted = inspect.signature(model.forward).parameters
        flexible = "interpolate_pos_encoding" in accepted and hasattr(model, "config")
        self._options = {"interpolate_pos_encoding": True} if flexible else {}
        self._library = type(model).__module__.partition(".")[0] in ("timm", "torchvision", "transformers")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A hand-written network never becomes channels-last, because flattening with `view` fails in that layout."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not self._library:
            self.model.to(memory_format=torch.contiguous_format)
        return self

    def _all_outputs(self, images: Tensor) -> list[Tensor]:
        inputs = (images - self.mean) / self.std
        inputs = inputs[:, [2, 1, 0]] if self.bgr else inputs
        inputs = inputs if self._library or torch.compiler.is_exporting() else inputs.contiguous()
        return [*_tensors(self.model(inputs, **self._options))]

    def _logits(self, images: Tensor) -> Tensor:
        with ExitStack() as stack:
            last = stack.enter_context(_LastSquashing()) if self.scores == "squashed" else None
            logits = self._all_outputs(images)[self.output]
        logits = last.before if last and last.before is not None else logits
        logits = logits if logits.ndim == 2 else logits.reshape(images.shape[0], -1)
        if self.scores == "probabilities":
            shares = torch.cat([1 - logits, logits], 1) if logits.shape[1] == 1 else logits
            return shares.clamp_min(SMALLEST_PROBABILITY).log()
        # Splitting a lone logit between the two classes gives each of them a map.
        return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits

    @contextmanager
    def _watching(self, names: list[str], *, gradients: bool) -> Iterator[dict[str, Tensor]]:
        """Collects the modules' outputs, in the order in which they were last computed."""
        seen: dict[str, Tensor] = {}

        def hook(name: str) -> Callable[..., Any]:
            def keep(_: nn.Module, __: Any, output: Any) -> Any:
                output = _with_gradient(output) if gradients else output
                if (tensor := next(_tensors(output), None)) is not None:
                    seen.pop(name, None)
                    seen[name] = tensor
                return output

            return keep

        with ExitStack() as stack:
            for name in names:
                stack.enter_context(self.model.get_submodule(name).register_forward_hook(hook(name)))
            yield seen

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        with self._watching([self.layer] if self.layer else [], gradients=False) as seen:
            return self._logits(images), *seen.values()

    def look(self, images: Tensor) -> Look:
        if self.layer is None:
            return Look(self(images), lambda classes: images.new_zeros(len(classes), 1, 1))
        with torch.enable_grad(), self._watching([self.layer], gradients=True) as seen:
            logits, features = self._logits(images), seen[self.layer]
        tracked = images.requires_grad

        def class_map(classes: Tensor) -> Tensor:
            chosen = torch.zeros_like(logits).scatter(1, classes[:, None], 1)
            (gradient,) = torch.autograd.grad(logits, features, chosen, retain_graph=True)
            return weighted_cells(features if tracked else features.detach(), gradient)

        return Look(logits if tracked else logits.detach(), class_map)

    @property
    def findings(self) -> dict[str, Any]:
        return {"layer": self.layer, "scores": self.scores, "output": self.output}

    def examine(self, images: Tensor, classes: int = 0) -> None:
        """Set the `findings` from a trial run. Of several outputs, it takes the first that has `classes` scores."""
        with _LastSquashing() as last:
            outputs = self._all_outputs(images)
        fitting = (place for place, one in enumerate(outputs) if max(2, one.numel() // len(images)) == classes)
        self.output = next(fitting, 0)
        scores = outputs[self.output].reshape(len(images), -1)
        if last.after is not None and torch.equal(last.after.flatten(), scores.flatten()):
            self.scores = "squashed"
        elif (last.after is not None or scores.shape[1] > 1) and are_probabilities(scores.numpy()):
            # A lone output between 0 and 1 can as well be a logit, if no sigmoid or softmax went into it.
            self.scores = "probabilities"
        skipped = (nn.Flatten, nn.Identity, nn.Dropout)
        modules = {name: one for name, one in self.model.named_modules() if name and not isinstance(one, skipped)}
        with torch.enable_grad(), self._watching(list(modules), gradients=True) as seen:
            logits = self._logits(images)
        maps = {name: seen[name] for name in feature_maps({name: one.shape for name, one in seen.items()}, len(images))}
        seed = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))

        def layers() -> Iterator[Layer]:
            for name, one in maps.items():
                if logits.requires_grad and one.requires_grad:
                    (gradient,) = torch.autograd.grad(logits, one, seed, retain_graph=True, allow_unused=True)
                    if gradient is not None:
                        yield Layer(name, gradient.numpy(), "Norm" in type(modules[name]).__name__)

        self.layer = choose_layer(layers())
