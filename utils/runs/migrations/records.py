"""Adds the keys that records of formats 1 to 3 lack."""

from typing import Any


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with the values that its run had for the keys that were added since."""
    version = record.get("format_version")
    protocol = record.get("protocol")
    config = record.get("config")
    if version not in (1, 2, 3) or not isinstance(protocol, dict) or not isinstance(config, dict):
        return record
    added_keys = {"head_init": "zero"}
    if config.get("model_name") == "ranpac":
        added_keys["tuner"] = config.get("tuner", "adapter")
    if version < 3:
        protocol |= {"flip": True, "balance": False}
        added_keys |= _get_legacy_settings(config, version)
    return record | {
        "config": config | added_keys,
        "method": (record.get("method") or {}) | added_keys,
    }


def _get_legacy_settings(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the settings that make the current code build the network of format 1 or 2."""
    if config.get("model_name") == "foster":
        return {"keep_teacher": False}
    if config.get("model_name") != "iprompt_plus":
        return {}
    rows_per_task = -(-max(config["size"], config["nb_tasks"]) // config["nb_tasks"])
    settings = {"rows": rows_per_task, "feature_depths": 1, "unit_features": False}
    return settings | ({"class_rank": 0, "class_share": 0.1} if version == 1 else {})
