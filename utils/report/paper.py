"""Looks up the results in the paper (arXiv 2403.11537, Tables 1 to 4 and 6)."""

from utils.report.collect import Comparison
from utils.system.files import ROOT, read_json

PAPER_RESULTS = read_json(ROOT / "utils" / "report" / "paper.json")


def get_paper_results(comparison: Comparison) -> dict[str, list[float]]:
    """Return Avg-Acc and Last-Acc by method title, if data, tasks and backbone match the paper."""
    run = comparison.first_run
    data = PAPER_RESULTS["datasets"].get(run.protocol["dataset"])
    is_comparable = (
        data
        and run.protocol["weights"] == PAPER_RESULTS["weights"]
        and run.protocol["img_size"] == PAPER_RESULTS["img_size"]
        and not run.protocol["val_fraction"]
        and run.train_images + run.test_images == data["train_images"] + data["test_images"]
    )
    return dict(data["scenarios"].get(comparison.scenario_title, {})) if is_comparable else {}


def format_paper_note(comparison: Comparison) -> str:
    """Return a note that lists the differences between the runs and the paper's protocol."""
    run = comparison.first_run
    preset = read_json(ROOT / "exps" / "presets" / "paper.json")
    if run.online:
        return "Paper: as printed in arXiv 2403.11537, on the authors' own stream and transforms."
    differences = [
        key
        for key, value in preset.items()
        if any(
            method_run.config[key] not in (value if key == "seed" else [value])
            for method in comparison.methods
            for method_run in method.runs
        )
    ]
    differences += [key for key in ("class_order", "order_seed") if key in run.protocol]
    if (
        run.split.startswith("iprompt's")
        or run.test_images != PAPER_RESULTS["datasets"][run.protocol["dataset"]]["test_images"]
    ):
        differences.append("the train/test split")
    note = "Paper: as printed in arXiv 2403.11537, not measured here."
    return (
        f"{note} These runs differ from the paper preset in: {', '.join(differences)}."
        if differences
        else note
    )
