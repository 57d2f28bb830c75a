"""The commands that prepare data, train and export. Each imports what it alone needs, as torch is slow to load."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bt_export.errors import ExportError, RecipeError
from bt_export.recipes.tables import built_in, load_recipe
from bt_runtime.errors import BtError
from bt_runtime.support import check_writable

if TYPE_CHECKING:
    from bt_export.training.run import Plan

log = logging.getLogger(__name__)


def recipes(options: Namespace) -> None:
    if options.recipe:
        recipe = load_recipe(options.recipe)
        changes = {name: recipe.changes([name], ()) for name in recipe.options}
        lines = {name: " ".join(f"{t}.{key}={value}" for t, key, value in one) for name, one in changes.items()}
    else:
        lines = {name: load_recipe(name).description for name in built_in()}
    for name, text in lines.items():
        print(f"{name:{max(map(len, lines))}}  {text}")


def plan_from(options: Namespace, **others: Any) -> "Plan":
    from bt_export.training.run import Plan

    if options.seed < 0:
        raise BtError(f"the seed is {options.seed}; expected 0 or more")
    recipe = load_recipe(options.recipe, _settings(options), options.option)
    data = tuple(path.absolute() for path in options.data)
    return Plan(recipe=recipe, data=data, split=options.split, seed=options.seed, **others)


def _settings(options: Namespace) -> list[str]:
    return [*options.set, *[f"schedule.epochs={options.epochs}"] * bool(options.epochs)]


def train(options: Namespace) -> None:
    from bt_export.heads.fitting import check_groups, usable_heads
    from bt_export.training import trainer
    from bt_export.training.run import Run

    teacher = options.teacher and options.teacher.absolute()
    validation = {"validation_fold": options.validation_fold, "validation_sites": tuple(options.validation_site)}
    plan = plan_from(options, teacher=teacher, start_from=options.start_from, **validation)
    folder = options.output or Path("runs", plan.recipe.name)
    if options.recipe in built_in() and (earlier := Run.earlier_recipe(folder, options.recipe)):
        log.info("%s holds a run of an earlier release, which keeps that release's recipe", folder)
        plan = plan.model_copy(update={"recipe": earlier.changed(options.option, _settings(options))})
    heads, run = usable_heads(plan.recipe, ()), Run.resumed(folder, plan)
    run.check_weights()
    data = run.load_data()
    if data.background is None:
        log.info("if one of these classes means no lesion, say so: --set labels.background=NAME")
    typed = data.training.allowed.sum(axis=1) == 1
    for name in heads:  # now, and not after hours of training
        check_groups(name, data.training.allowed[typed].argmax(axis=1), data.training.groups[typed])
    trainer.train(Run.start(folder, plan), options.device, data)
    print(f"trained; next: bt-export export {folder}")


def export(options: Namespace) -> None:
    from bt_export.graph.export import export as export_run
    from bt_export.graph.untrained import export_untrained
    from bt_export.training.run import Run
    from bt_export.training.weights import SUFFIX, write_weights

    if options.weights and (options.untrained or options.weights.suffix != SUFFIX):
        raise BtError(f"--weights needs a trained run, and a file that ends in {SUFFIX}")
    heads = options.head.split(",") if options.head else ()
    if options.output and options.output.suffix != ".onnx" and options.output.is_file():
        raise BtError(f"{options.output} is no model, and would be lost; give an --output that ends in .onnx")
    if options.untrained:
        recipe = load_recipe(options.source, options.set, options.option)
        output = options.output or Path(f"{recipe.name}-untrained.onnx")
        info, outcome = export_untrained(recipe, output, heads, options.precision), "untrained"
    else:
        run = Run.open(Path(options.source))
        recipe = run.plan.recipe.changed(options.option, options.set)
        if not recipe.trains_like(run.plan.recipe):
            raise RecipeError("export can change only the tables features, head, abstaining and series; train again")
        output = options.output or run.folder / "model.onnx"
        check_writable(output.parent)
        recipe = recipe.model_copy(update={"name": options.name or recipe.name})
        run = Run(run.folder, run.plan.model_copy(update={"recipe": recipe}))
        data = run.load_data()
        info = export_run(run, output, heads, options.precision, data, options.fingerprints)
        if options.weights:
            write_weights(run.trained_network(data), data.classes, options.weights)
        outcome = f"validation accuracy {info.scores['validation']['accuracy']:.1%}"
    print(f"wrote {output}: {info.head} head, {info.precision}, {outcome}")


def train_denoiser(options: Namespace) -> None:
    from bt_export.training.denoising import train_denoisers
    from bt_export.training.run import Plan, Run

    recipe = load_recipe("gamma-glcm")
    data = Run(options.output, Plan(recipe=recipe, data=options.data)).load_data()
    train_denoisers(data, recipe.enhancement.gamma, options.output, options.steps, options.bfloat16, options.device)
    print(f"trained; use: --set enhancement.denoiser={options.output / 'dncnn-slim.safetensors'}")


def slices(options: Namespace) -> None:
    from bt_export.data.brats import write_slices

    count = write_slices(options.folder, options.output, options.sequences.split(","), options.grades, options.step)
    print(f"wrote {count} slices; next: bt-export train RECIPE --data {options.output / 'slices.csv'}")


def firmware(options: Namespace) -> None:
    from bt_export.graph.firmware import export_for_frames, export_for_series

    if options.matrix:
        aspect = 1.0 if options.aspect is None else options.aspect
        export_for_frames(options.model, options.matrix, options.dtype or "uint16", aspect, options.output)
        print(f"wrote {options.output}, and the frame of its self-test, {options.output}.raw")
    elif options.dtype or options.aspect is not None:
        raise ExportError("--dtype and --aspect need --matrix; leave them out, as a file for series takes any")
    else:
        export_for_series(options.model, options.output)
        print(f"wrote {options.output}, and a generated series to try it on, {options.output}.raw")
