"""Selects the scenario class of a protocol. A new scenario must be listed here."""

from collections.abc import Sequence

from utils.data.domains import DomainScenario
from utils.data.scenarios import (
    ExtensionScenario,
    IncrementScenario,
    ListedSizesScenario,
    RandomSizesScenario,
    Scenario,
)
from utils.data.si_blurry import SiBlurryScenario
from utils.engine.settings import ProtocolSettings
from utils.system.errors import UserError

SCENARIO_CLASSES: list[type[Scenario]] = [
    ListedSizesScenario,
    RandomSizesScenario,
    SiBlurryScenario,
    DomainScenario,
]


def create_scenario(protocol: ProtocolSettings, earlier_tasks: Sequence[int] = ()) -> Scenario:
    """Return the scenario of `protocol`. `earlier_tasks` are the task sizes of a parent run."""
    if earlier_tasks:
        return ExtensionScenario(protocol, earlier_tasks)
    requested = [
        scenario_class
        for scenario_class in SCENARIO_CLASSES
        if getattr(protocol, scenario_class.key)
    ]
    selected, *others = requested or [IncrementScenario]
    if others:
        raise UserError(
            f'"{selected.key}" and "{others[0].key}" exclude each other; set one to null'
        )
    return selected(protocol)
