"""`dopamine-lm plot`."""

from pathlib import Path

from absl import flags

from dopamine_lm.cli.common import encodable
from dopamine_lm.errors import UserError

SUMMARY = "Draw or tabulate runs, sweeps, their evaluations, baselines/NAME and Dopamine's JSON curves."
PATHS = "DIR... --output FILE"
EXAMPLE = "dopamine-lm plot baselines/cartpole --output table.tex --columns final,best,auc --threshold 475"
_COLUMNS = ("final", "best", "auc")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "output", None, "A .png, .svg or .pdf, with a .csv beside it; or a .csv or .tex.", flag_values=values
    )
    flags.DEFINE_string("metric", None, "By default eval_return, or else train_return.", flag_values=values)
    flags.DEFINE_enum("x_axis", "steps", ["steps", "frames", "minutes"], "Frames are Atari's.", flag_values=values)
    flags.DEFINE_multi_string("method", [], "Show only these. 'old -> new' renames one.", flag_values=values)
    flags.DEFINE_integer("max_steps", None, "Leave out what came later.", 1, flag_values=values)
    flags.DEFINE_enum("panels", "all", ["all", "tasks", "aggregate"], "Which to draw.", flag_values=values)
    flags.DEFINE_list("columns", ["final"], f"The table's, among {','.join(_COLUMNS)}.", flag_values=values)
    flags.DEFINE_float("threshold", None, "Adds how long the metric takes to reach this.", flag_values=values)
    flags.DEFINE_bool("caption", True, "Say in the figure what its lines and bands are.", flag_values=values)
    flags.DEFINE_string("size", None, "The figure's width and height in inches, such as 5.5x2.5.", flag_values=values)
    flags.DEFINE_multi_string("label", [], "'old -> new' renames a title or an axis's label.", flag_values=values)
    flags.DEFINE_integer("smooth", 1, "Draw each run's mean over this many points.", 1, flag_values=values)
    flags.DEFINE_multi_string("reference", [], "A level line: '[task:] [name =] score'.", flag_values=values)


def run(values: flags.FlagValues, *paths: str) -> None:
    from dopamine_lm.results import appearance, comparison, report, sources

    if not (paths and values.output):
        raise UserError("Name what to plot and where: dopamine-lm plot DIR... --output FILE")
    columns = list(dict.fromkeys(name.lower() for name in values.columns))
    if not columns or set(columns) - set(_COLUMNS):
        raise UserError(f"--columns takes some of {','.join(_COLUMNS)}, and not {','.join(values.columns)!r}.")
    curves = sources.find_curves(paths)
    compared = comparison.compare(curves, values.metric, values.method, values.max_steps, values.smooth, values.x_axis)
    look = appearance.Appearance(
        has_caption=values.caption,
        size=None if values.size is None else appearance.read_size(values.size),
        labels=dict(map(appearance.read_label, values.label)),
        references=[appearance.read_reference(text, list(compared.tasks)) for text in values.reference],
    )
    output = Path(values.output).expanduser()
    table = report.write_report(compared, output, values.panels, columns, values.threshold, look)
    print(encodable(table), end="")
