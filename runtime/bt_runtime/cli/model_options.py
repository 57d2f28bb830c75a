"""Which model runs on which engine, from a command's options and the device profile."""

import argparse
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import bt_models
from bt_runtime.classifier import Classifier
from bt_runtime.cli.command import add_engine_arguments, positive, say
from bt_runtime.engines import ENGINES
from bt_runtime.engines.profile import Profile, default_path, load_profile
from bt_runtime.model import Model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="FILE|NAME", help=f"a file, or one of: {', '.join(bt_models.shipped())}")
    parser.add_argument("--backend", choices=("auto", *ENGINES), help="default: auto")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="the most slices in the engine at once")
    parser.add_argument("--profile", metavar="FILE|none", help="default: the one that bt-bench saved, if any")
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="where to keep compiled models")
    add_engine_arguments(parser)


@dataclass(frozen=True)
class Choice:
    settings: Profile
    cache_dir: Path | None

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Choice":
        """Options win. The saved profile was measured for one model and engine, and says nothing about others."""
        given = {key: value for key in asdict(Profile()) if (value := getattr(options, key))}
        path, stored = Path(options.profile or default_path()), {}
        if options.profile != "none" and (options.profile or os.path.isfile(path)):
            stored = asdict(load_profile(path))
            if options.profile or all(
                given.get(key, stored[key]) == stored[key] for key in ("model", "backend", "device")
            ):
                say(f"using the profile {path}")
            else:
                stored = {}
        return cls(Profile(**stored | given), options.cache_dir)

    def load(self) -> Model:
        return load_model(self.settings.model, self.settings.backend or "auto")

    def open(self, model: Model) -> Classifier:
        given, backend = self.settings, self.settings.backend or "auto"
        return Classifier(
            model,
            backend,
            threads=given.threads,
            mode=given.mode or "throughput",
            device=given.device,
            cache_dir=self.cache_dir,
            batch_size=given.batch_size,
        )

    def open_and_say(self, model: Model) -> Classifier:
        classifier = self.open(model)
        chosen = " (chosen by auto)" if self.settings.backend in (None, "auto") else ""
        name = model.info.name if Path(model.source) in bt_models.shipped().values() else model.source
        say(f"model {name} ({model.info.precision}), {classifier.engine.description}{chosen}")
        return classifier
