"""How many of a run's saved models' predictions change when a cue is taken away."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from ray_ood.data.arrays import from_arrow
from ray_ood.data.samplers import generator
from ray_ood.groups.cues.base import Altered, Cue, Sample
from ray_ood.io.storage import Location
from ray_ood.models.backbones.base import FrozenBackbone
from ray_ood.models.backbones.locating import locate_frozen
from ray_ood.models.embedding import Embedding
from ray_ood.models.saving import load_model
from ray_ood.runs.records import LOGITS
from ray_ood.runs.run import Run
from ray_ood.serving.network import Network

# How many rows a cue is taken out of. A backbone's pass over them is most of a diagnosis' time.
_MOST_ROWS = {"features": 4096, "pixels": 512, "text": 128, "images": 48}
# Training rows make up this many, where validation has too few with the cue.
_FEWEST_ROWS = 30


@dataclass(frozen=True)
class Models:
    """The saved models of some `studies`, on the places of a sample."""

    run: Run
    studies: list[str]
    sample: Sample
    attribute: np.ndarray | None
    backbone: Location | None = None
    trust_code: bool = False

    @cached_property
    def _networks(self) -> dict[str, Network]:
        """A head is loaded without its frozen backbone, which all heads share."""
        networks = {}
        for name in self.studies:
            folder = self.run.winner(name)
            saved = load_model(folder, self.trust_code, self.backbone)
            networks[name] = (
                Network(saved, saved.inputs, None, "float32")
                if saved.inputs.kind == "features"
                else Network.load(folder, self.backbone, self.trust_code)
            )
        return networks

    @cached_property
    def _frozen(self) -> FrozenBackbone:
        winner = self.run.winner(self.studies[0])
        return Network.load(winner, self.backbone, self.trust_code).embedder

    def features(self) -> dict[str, np.ndarray]:
        """The frozen backbone's features of the sample's images, which the cache usually has."""
        dataset, embedded = self.sample.dataset, self._networks[self.studies[0]].saved.embedded
        if embedded is None or dataset.manifest.inputs.kind not in ("images", "pixels"):
            return {}
        names = locate_frozen(embedded, self.run.winner(self.studies[0]), self.backbone)
        embedding = Embedding.like(embedded, dataset, *names)
        parts = [embedding.features(split, rows) for split, rows in self.sample.ids.items()]
        return {view: np.concatenate([part[view] for part in parts]) for view in parts[0]}

    def _decided(self, name: str, logits: np.ndarray, places: np.ndarray) -> np.ndarray:
        attribute = None if self.attribute is None else self.attribute[places]
        return self._networks[name].saved.decision.decide(logits, attribute)

    @cached_property
    def stored(self) -> dict[str, np.ndarray]:
        """The predictions at the validation places, from the run's logits.

        A method that is fitted on validation rows has stored those of the half that it held out.
        """
        places, predictions = np.arange(len(self.sample))[self.sample.validation], {}
        for name, network in self._networks.items():
            table = self.run.stored_rows(name).read_table(LOGITS, ["split", "saved", "logits"])
            own = table.filter(pc.field("saved") & (pc.field("split") == "validation"))
            logits = from_arrow(own["logits"], (len(network.saved.classes),))
            predictions[name] = self._decided(name, logits[self.sample.ids["validation"]], places)
        return predictions

    def _predict(self, inputs: Altered, places: np.ndarray) -> dict[str, np.ndarray]:
        reads_features = self._networks[self.studies[0]].inputs.kind == "features"
        is_raw = self.sample.dataset.manifest.inputs.kind != "features"
        if isinstance(inputs, np.ndarray) and reads_features and is_raw:
            inputs = self._frozen(inputs)
        return {
            name: self._decided(
                name,
                network.logits(network.viewed(inputs) if isinstance(inputs, Mapping) else inputs),
                places,
            )
            for name, network in self._networks.items()
        }

    def changed(self, cue: Cue, features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each model, whether its prediction changes in each row that was tried."""
        if cue.without is None:
            return {}
        places = generator(0).permutation(np.flatnonzero(cue.holds | cue.shuffles))
        later = places >= self.sample.train.stop
        most = _MOST_ROWS["features" if cue.kind == "cluster" else self._kind]
        places = np.concatenate([places[later], places[~later]])
        places = places[: np.clip(later.sum(), _FEWEST_ROWS, most)]
        whole = {view: vectors[places] for view, vectors in features.items()}
        before = self._predict(whole or self.sample.inputs(places), places)
        after = self._predict(cue.without(places), places)
        return {name: before[name] != after[name] for name in self.studies}

    @property
    def _kind(self) -> str:
        return self.sample.dataset.manifest.inputs.kind
