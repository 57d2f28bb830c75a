"""The report's charts and pictures, each as a data URI."""

import base64
import io
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bt_export.evaluation.metrics import Answers
from bt_export.evaluation.robustness import DAMAGES
from bt_export.evaluation.slices import PICTURE_SIDE, Square
from bt_runtime.support import printable

P = ParamSpec("P")
LEAST_TO_EMBED = 16
# Names stay text: never a formula, and drawn by the browser, which has more scripts than matplotlib's font.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _chart(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def saved(*given: P.args, **named: P.kwargs) -> str:
        stream = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            warnings.simplefilter("ignore", FutureWarning)  # UMAP's, of its own defaults
            draw(*given, **named).savefig(stream, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()

    return saved


def _panels(labels: Sequence[tuple[str, str, str]], rows: int = 1, width: float = 2.9) -> tuple[Figure, Any]:
    figure = Figure((width * len(labels) / rows, 0.93 * width * rows), layout="constrained")
    panels = figure.subplots(rows, len(labels) // rows, squeeze=False).ravel()
    for panel, (title, x, y) in zip(panels, labels, strict=True):
        panel.set(title=title, xlabel=x, ylabel=y)
    return figure, panels


def _name(text: str) -> str:
    return f" {printable(text)[:40]}"  # a legend leaves out what starts with an underscore


@_chart
def curves(answers: Answers) -> Figure:
    """ROC, precision and recall, reliability, and accuracy against coverage."""
    figure, (roc, precision, reliability, coverage) = _panels(
        [
            ("ROC", "1 - specificity", "recall"),
            ("Precision and recall", "recall", "precision"),
            ("Reliability", "confidence; the area is the count", "accuracy"),
            ("Accuracy against coverage", "share answered, surest first", "accuracy"),
        ]
    )
    questions = {name: answers.question(index) for index, name in enumerate(answers.info.classes)}
    if answers.info.background:
        questions["any tumour"] = answers.tumour
    for index, (name, question) in enumerate(questions.items()):
        truth, score = question.truth[question.among], question.score[question.among]
        if 0 < truth.sum() < len(truth):
            roc.plot(*roc_curve(truth, score)[:2], color=f"C{index}", label=_name(name))
            precision.plot(*precision_recall_curve(truth, score)[1::-1], color=f"C{index}")
            roc.legend(loc="lower right")
    if not roc.lines:
        for panel in (roc, precision):
            panel.text(0.5, 0.5, "needs cases of two classes", ha="center", color="grey")
    counts, confidences, hits = (bins := answers.reliability().sum(axis=0))[bins[:, 0] > 0].T
    reliability.plot((0, 1), (0, 1), ":", color="grey")
    reliability.scatter(confidences / counts, hits / counts, 8 + 200 * counts / max(counts.sum(), 1), clip_on=False)
    taken = np.arange(1, len(answers.right) + 1)
    coverage.plot(taken / len(taken), np.cumsum(answers.right[np.argsort(-answers.confidence, kind="stable")]) / taken)
    if answers.is_ok.any():
        ok_accuracy = answers.label_is_true[answers.is_ok].mean()
        coverage.plot(answers.is_ok.mean(), ok_accuracy, "o", label="the ok answers")
        coverage.legend(loc="lower left")
    return figure


@_chart
def training(history: Sequence[dict[str, float]]) -> Figure:
    """The losses and the accuracy by epoch."""
    keys = ("training_loss", "validation_loss", "validation_accuracy")
    figure, panels = _panels([(key.replace("_", " ").capitalize(), "epoch", "") for key in keys])
    for panel, key in zip(panels, keys, strict=True):
        panel.plot(range(1, len(history) + 1), [epoch.get(key, np.nan) for epoch in history], ".-")
    return figure


@_chart
def robustness(tables: dict[str, list[dict[str, Any]]]) -> Figure:
    """A line for each model, under each kind of damage."""
    measures = {"accuracy": "accuracy", "calibration_error": "calibration error", "ok_share": "share answered ok"}
    cells = [(key, damage) for key in measures for damage in DAMAGES]
    labels = [
        (
            damage * (key == "accuracy"),
            DAMAGES[damage][0] * (key == "ok_share"),
            measures[key] * (damage == cells[0][1]),
        )
        for key, damage in cells
    ]
    figure, panels = _panels(labels, len(measures), 2.3)
    for panel, (key, damage) in zip(panels, cells, strict=True):
        for name, table in tables.items():
            rows = [row for row in table if row["damage"] in ("none", damage)]
            levels = [f"{row['level']:g}" if row["level"] else "none" for row in rows]
            panel.plot(levels, np.array([row[key]["value"] for row in rows], float), ".-", label=_name(name))
        panel.set_ylim(0, 1.02)
    panels[0].legend(loc="lower left")
    return figure


def prepare_helper() -> None:
    """For the process that runs `embeddings`, which its parent ends by killing it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tqdm.set_lock(threading.RLock())  # UMAP's progress bars would leave a semaphore behind


def reduced(features: NDArray[Any]) -> NDArray[Any]:
    """The principal components that `embeddings` starts from."""
    return np.asarray(PCA(min(30, *features.shape), random_state=0).fit_transform(features))


@_chart
def embeddings(features: NDArray[Any], labels: Sequence[str]) -> Figure:
    """t-SNE and UMAP."""
    from umap import UMAP  # slow to import, as it compiles

    methods = {
        "t-SNE": TSNE(perplexity=min(30, len(labels) / 4), random_state=0),
        "UMAP": UMAP(init="pca", random_state=0, n_jobs=1),
    }
    figure, panels = _panels([(name, "", "") for name in methods], width=4)
    for panel, method in zip(panels, methods.values(), strict=True):
        with threadpool_limits(1):
            places = method.fit_transform(features)
        for name in sorted(set(labels)):
            panel.plot(*places[np.array(labels) == name].T.round(2), ".", markersize=4, label=_name(name))
        panel.set(xticks=[], yticks=[])
    panels[0].legend()
    return figure


def picture(square: Square, heat: NDArray[Any] | None = None) -> str:
    """A slice with its labelled box, and with a heat map of `PICTURE_SIDE` pixels if one is given."""
    grey, box = cv2.resize(square.grey, (PICTURE_SIDE, PICTURE_SIDE), interpolation=cv2.INTER_AREA), square.box
    colour = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)
    if heat is not None:
        glow = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
        colour = cv2.addWeighted(colour, 0.55, glow, 0.55, 0)
    if box:
        x0, y0, x1, y1 = (round(value * len(grey)) for value in box)
        cv2.rectangle(colour, (x0, y0), (x1, y1), (90, 255, 90))
    return "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", colour)[1].data).decode()
