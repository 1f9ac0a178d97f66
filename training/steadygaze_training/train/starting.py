"""A network's first weights: random, published, or those of the model that the run starts from."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from steadygaze_training.batches import batch_size
from steadygaze_training.checkpoint import AnyNetwork
from steadygaze_training.data.dataset import Rows
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.origin import take_weights

PROBE_IMAGES_PER_CLASS = 50
PROBE_LOGIT_SCALE = 6


def new_network(
    context: TrainingContext, architecture: AnyNetwork, place: int | None, twins: int = 0
) -> tuple[Network, str]:
    """For the member at `place`, or with None for the sentinel. Also says where it came from, for the model card.

    Members with the same architecture would get the same seed, so `twins` gives each its own initial weights.
    """
    context.reseed(str(architecture) + "'" * twins)
    labels, origin, plan = context.index.labels, context.origin, context.recipe.sentinel if place is None else None
    if origin and (donor := origin.start_for((plan or context.recipe.members).network, place)):
        network, how = architecture.build(len(labels)), f"Fine-tuned from {origin.name}"
        keeps_head = isinstance(donor.network, Network) and donor.description.labels == labels
        take_weights(network, donor.network, head=keeps_head)
    elif isinstance(architecture, Pretrained):
        network, how = architecture.build(len(labels), download=True), "Fine-tuned from published weights"
        keeps_head = False
    else:
        return architecture.build(len(labels)), "Trained from scratch"
    network.to(context.processes.device).eval().requires_grad_(False)
    if not keeps_head:
        _fit_head(network, context.rows, len(labels))
    return network, how


def embeddings(network: Network, rows: Rows, chosen: Tensor) -> Tensor:
    batches = chosen.split(batch_size(rows.images(chosen[:1])))
    with torch.no_grad():
        return torch.cat([network.embed(network.features(stretch(rows.images(batch)))) for batch in batches])


def _fit_head(network: Network, rows: Rows, classes: int) -> None:
    """Initialise the head by ridge regression. A random head's gradients would wreck the pretrained features."""
    chosen = rows.training[:: max(1, len(rows.training) // (PROBE_IMAGES_PER_CLASS * classes))]
    features = embeddings(network, rows, chosen).double()
    centred = features - features.mean(0)
    moments = centred.T @ centred
    ridge = (moments.diag().mean() + 1e-6) * torch.eye(len(moments), device=moments.device)
    weight = PROBE_LOGIT_SCALE * torch.linalg.solve(
        moments + ridge, centred.T @ one_hot(rows.classes[chosen], classes).double()
    )
    network.head.load_state_dict({"weight": weight.T, "bias": -features.mean(0) @ weight})
