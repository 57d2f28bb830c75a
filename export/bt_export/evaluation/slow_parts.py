"""What `--quick` leaves out: robustness, fidelity, features and explanations, each on a random sample."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from joblib.externals.loky import get_reusable_executor

from bt_export.evaluation import charts
from bt_export.evaluation.cases import Case
from bt_export.evaluation.explain import explained
from bt_export.evaluation.fidelity import fidelity
from bt_export.evaluation.measures import Record
from bt_export.evaluation.outcomes import Entrant
from bt_export.evaluation.robustness import moved_by_spikes, on_photographs, robustness
from bt_export.evaluation.sample import Sampled, sampled
from bt_runtime.model import FEATURES

_FOR_ROBUSTNESS, _FOR_EMBEDDINGS, _FOR_BOXES, _FOR_FIDELITY = 250, 500, 100, 16


def add_slow_parts(report: Record, pictures: Record, entrants: Sequence[Entrant], cases: Sequence[Case]) -> None:
    """Adds their figures to the report, and their charts to the page's pictures."""
    sample, boxed = _drawn(cases, entrants)
    if not sample:
        return
    with ExitStack() as stack:
        # UMAP compiles for half a minute and then takes one core, so it runs beside the rest.
        helper = get_reusable_executor(1, initializer=charts.prepare_helper)
        stack.callback(helper.shutdown, kill_workers=True)
        embeddings = {}
        for number, (name, model, classifier, outcomes) in enumerate(entrants):
            outputs = classifier.run(np.array([one.seen[number].model_input(model.info) for one in sample]))
            if len(sample) >= charts.LEAST_TO_EMBED:
                labels = [one.case.entry.label for one in sample]
                embeddings[name] = helper.submit(charts.embeddings, charts.reduced(outputs[FEATURES]), labels)
            tumours_first = sorted(sample, key=lambda one: not outcomes[one.row].has_tumour)
            shown = [(outcomes[one.row], one.seen[number]) for one in boxed or tumours_first]
            record, drawn = report["models"][name], pictures["models"][name]
            record["explanation"], drawn["explanations"] = explained(model, classifier, outputs, shown)
            record["moved_by_spikes"] = moved_by_spikes(sample[:_FOR_ROBUSTNESS], classifier)
            record["photographs"] = on_photographs(classifier)

        report["robustness"] = _robustness(sample[:_FOR_ROBUSTNESS], entrants)
        pictures["robustness"] = charts.robustness(report["robustness"])
        report["fidelity"] = fidelity(sample[:_FOR_FIDELITY], {one.name: one.model.info for one in entrants})
        for name, embedding in embeddings.items():
            pictures["models"][name]["embeddings"] = embedding.result()


def _drawn(cases: Sequence[Case], entrants: Sequence[Entrant]) -> tuple[list[Sampled], list[Sampled]]:
    """Some of all the heads, and some of those with a box."""
    heads = [row for row in np.random.default_rng(0).permutation(len(cases)).tolist() if cases[row].listed.is_head]
    any_rows = heads[:_FOR_EMBEDDINGS]
    boxed_rows = [row for row in heads if cases[row].entry.box][:_FOR_BOXES]
    infos = [one.model.info for one in entrants]
    found = {row: one for row in {*any_rows, *boxed_rows} if (one := sampled(cases, row, infos))}
    return [found[row] for row in any_rows if row in found], [found[row] for row in boxed_rows if row in found]


def _robustness(sample: Sequence[Sampled], entrants: Sequence[Entrant]) -> Record:
    allowed = [np.array([entrant.outcomes[one.row].allowed for one in sample]) for entrant in entrants]
    tables = robustness(sample, [one.classifier for one in entrants], allowed)
    return {one.name: table for one, table in zip(entrants, tables, strict=True)}
