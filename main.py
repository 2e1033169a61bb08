"""Implements the command line: parses the arguments, calls `iprompt` and prints the result."""

import csv
import gc
import hashlib
import io
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import iprompt
from utils.cli.arguments import create_parser, parse_grid, parse_overrides
from utils.report.table import escape_csv_formula
from utils.system.allocator import configure_allocator
from utils.system.errors import PartialFailure, UserError, format_suggestion


def run_train(args: Namespace) -> None:
    runs = iprompt.train(args.config, **_collect_options(args, "presets", "fresh", "reuse"))
    from utils.report.summary import create_accuracy_tables

    for table in create_accuracy_tables([run.directory for run in runs]):
        print(f"\n{table.to_text()}")


def run_compare(args: Namespace) -> None:
    _write_result(lambda: iprompt.compare(args.configs, **_collect_experiment_options(args)), print)


def run_study(args: Namespace) -> None:
    _write_result(
        lambda: iprompt.study(args.study, only=args.only, **_collect_experiment_options(args)),
        print,
    )


def run_sweep(args: Namespace) -> None:
    _write_result(lambda: iprompt.sweep(args.config, **_collect_experiment_options(args)), print)


def run_report(args: Namespace) -> None:
    print(iprompt.report(*args.folders, out=args.out, stored=args.stored))


def run_predict(args: Namespace) -> None:
    def write_csv(predictions: list[iprompt.Prediction]) -> None:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["path", "class", "confidence"])
        for prediction in predictions:
            writer.writerow(
                [
                    escape_csv_formula(str(prediction.image)),
                    escape_csv_formula(prediction.label),
                    f"{prediction.confidence:.4f}",
                ]
            )

    _write_result(
        lambda: iprompt.load(args.run, lazy=True, **_collect_options(args)).predict(args.images),
        write_csv,
    )


def run_evaluate(args: Namespace) -> None:
    evaluation = iprompt.load(args.run, lazy=True, **_collect_options(args)).evaluate(args.folder)
    digest = hashlib.sha256(ascii([args.run, evaluation]).encode()).hexdigest()[:8]
    output_directory = args.out or f"logs/reports/evaluation-{digest}"
    evaluation.save(output_directory)
    print(f"{evaluation}\n\nCSV files and a picture: {output_directory}")


def run_extend(args: Namespace) -> None:
    options = _collect_options(args, "fresh")
    method_override = {key: options[key] for key in options.keys() & {"model_name"}}
    model = iprompt.load(args.run, lazy=True, **method_override)
    from utils.data.folders import read_classes
    from utils.experiment.processes import is_rank_zero

    if args.test:
        read_classes(args.test)  # fail before training if the directory is invalid
    model.extend(args.folder, **options)
    if not is_rank_zero():
        return
    results = model.results
    print(f"\nExtended run: {model.directory}")
    print(f"It has {len(model.class_names)} classes, {results.task_sizes[-1]} of them new.")
    held_out = f"{results.test_images} images held out of {args.folder}"
    print(f"Of the {held_out}, {results.last_acc}% are right.")
    if args.test:
        print(f"\n{model.evaluate(args.test)}")
    else:
        print("Earlier classes were not measured. --test FOLDER measures them on labelled images.")


def run_export(args: Namespace) -> None:
    model = iprompt.load(args.run, lazy=True, **_collect_options(args))
    model.export(args.file)
    print(f"Wrote {args.file}: {len(model.class_names)} classes.")


def run_check(args: Namespace) -> None:
    failures = iprompt.check(args.method, **_collect_options(args))
    for check, failure in failures.items():
        print(
            f"FAILED  {check}\n{textwrap.indent(failure, ' ' * 8)}"
            if failure
            else f"ok      {check}"
        )
    if failure_count := sum(map(bool, failures.values())):
        raise UserError(f"{args.method} fails {failure_count} of {len(failures)} checks")


def run_list(_: Namespace) -> None:
    for kind, names in iprompt.available().items():
        lines = textwrap.fill(" ".join(names), 100, initial_indent="  ", subsequent_indent="  ")
        print(f"{kind.capitalize()}:\n{lines}")


def run_plugin(args: Namespace) -> None:
    from utils.cli.plugin import install_plugin

    print("\n".join(install_plugin(args.checkout)))


def _collect_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the keys of --set together with the options `names`."""
    return parse_overrides(args.set) | {name: getattr(args, name) for name in names}


def _collect_experiment_options(args: Namespace) -> dict[str, Any]:
    slurm = None if args.slurm is None else parse_overrides(args.slurm, "--slurm")
    options = _collect_options(args, "presets", "fresh", "reuse", "devices", "out")
    return options | {"grid": parse_grid(args.grid), "slurm": slurm}


def _write_result[T](compute: Callable[[], T], write: Callable[[T], None]) -> None:
    """Pass the result of `compute` to `write`, even if it is that of a `PartialFailure`."""
    try:
        write(compute())
    except PartialFailure as failure:
        write(failure.result)
        raise


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "compare": run_compare,
    "study": run_study,
    "sweep": run_sweep,
    "report": run_report,
    "predict": run_predict,
    "evaluate": run_evaluate,
    "extend": run_extend,
    "export": run_export,
    "check": run_check,
    "list": run_list,
    "plugin": run_plugin,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables contain ± and Δ, and a file name need not be valid UTF-8.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    root_parser = create_parser()
    argv = sys.argv[1:] if argv is None else argv
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        root_parser.error(f'there is no command "{argv[0]}"{format_suggestion(argv[0], COMMANDS)}')
    args = root_parser.parse_args(argv)
    if not args.command and not args.config:
        root_parser.error("give --config FILE or a command")
    if args.command and argv[0].startswith("-"):
        root_parser.error("options go after the command's name")
    try:
        COMMANDS.get(args.command, run_train)(args)
    except (UserError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command, without --fresh, continues.", file=sys.stderr)
        return 130
    return 0


def launch() -> None:
    """Run the command line as the process's only job, which may set process-wide options."""
    gc.set_threshold(100_000)  # importing torch creates many long-lived objects
    configure_allocator()
    sys.exit(main())


if __name__ == "__main__":
    launch()
