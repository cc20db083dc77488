"""The presets of `shardmill sensors`: config files for public data sets, which lie in this folder.

A preset only fills in options, once, when the job is made. So the manifest records the values and
not the preset's name, and workers never read these files.
"""

import dataclasses
import json
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, ClassVar, Self

from beam_jobs.definition import JobDefinition
from schemas import options
from schemas.options import option

PRESETS = ("hhar", "wisdm", "wisdm2019", "uci-har", "pamap2", "mhealth", "motionsense")


class WithPresets(JobDefinition):
    """Adds the option `preset`, which gives values to the options that the caller leaves out."""

    preset: str | None = option(
        None,
        f"take the options for a public data set: {', '.join(PRESETS)}. Other options override "
        "it, and --dry-run prints the result as a config file",
        metavar="NAME",
        choices=PRESETS,
        effect="none",
    )
    # The lists of KEY=VALUE, which are overridden key by key. Each has a pattern for its keys.
    _keyed: ClassVar[Mapping[str, str]]
    _given_names: ClassVar[frozenset[str]]

    def __new__(cls, **given: Any) -> Self:
        # Only here can an option that was left out be told from one that was given its default.
        job = super().__new__(cls)
        object.__setattr__(job, "_given_names", frozenset(given))
        return job

    def __post_init__(self) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        names = vars(self).pop("_given_names")
        values = self._checked({name: getattr(self, name) for name in names})
        # `dataclasses.replace` gives every option, and the preset has then had its say.
        if values.get("preset") and names < fields.keys():
            preset = tomllib.loads(_text_of(values["preset"]))
            del preset["job"]
            values = self.overridden(self._checked(preset), values)
        for name in values.keys() & self._keyed.keys():
            values[name] = tuple(
                item for item in values[name] if not re.fullmatch(f"({self._keyed[name]})=", item)
            )
        for name, value in values.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    @classmethod
    def overridden(cls, base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options of a preset or a config file, with the `given` ones on top.

        `columns` and `label_names` are merged by key, and a key without a value, as in `series=`,
        stands for its removal. Where there are two ways to say a thing, the given way removes the
        other: a time column and `source_rate` do so, and so do a column and a field of
        `name_pattern` that have the same name.
        """
        base, given = dict(base), cls._checked(given)
        columns = [item.partition("=") for item in given.get("columns", ())]
        from_columns = {key for key, _, column in columns if column}
        from_elsewhere = set(re.findall(r"\{(\w+)", given.get("name_pattern") or ""))
        if given.get("source_rate"):
            from_elsewhere.add("time")
            base.pop("time_unit", None)
        if "time" in from_columns:
            base.pop("source_rate", None)
        if base.get("name_pattern"):
            base["name_pattern"] = _without_fields(base["name_pattern"], from_columns)

        merged = base | given
        for name in base.keys() & cls._keyed.keys():
            own = {item.partition("=")[0]: item for item in given.get(name, ())}
            removed = from_elsewhere if name == "columns" else set()
            kept = [item for item in base[name] if item.partition("=")[0] not in {*own, *removed}]
            merged[name] = (*kept, *given.get(name, ()))
        return merged

    @classmethod
    def _checked(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Converts options to their declared types, and leaves other keys, such as `json`."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        return {
            name: options.checked_value(cls, fields[name], value) if name in fields else value
            for name, value in values.items()
        }

    def as_config(self) -> str:
        """Returns a config file that gives the same data set as this job, without `preset`.

        It is the preset's own text. A paragraph that the job has overridden is left out, and the
        job's values for it follow at the end.
        """
        remaining = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
            if options.declaration_of(field).effect != "none" or field.name in ("input", "output")
        }
        paragraphs = []
        for paragraph in _text_of(self.preset).strip().split("\n\n") if self.preset else ():
            values = self._checked(tomllib.loads(paragraph))
            values.pop("job", None)
            if all(getattr(self, name) == value for name, value in values.items()):
                paragraphs.append(paragraph)
                remaining = {name: remaining[name] for name in remaining if name not in values}
        # For text, numbers and lists of them, JSON is also TOML.
        lines = [f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in remaining.items()]
        return "\n\n".join([*paragraphs, "\n".join(["# The options of this run.", *lines])]) + "\n"


def _text_of(preset: str) -> str:
    return resources.files(__name__).joinpath(f"{preset}.toml").read_text(encoding="utf-8")


def _without_fields(pattern: str, names: set[str]) -> str | None:
    """Returns a name pattern with `*` in place of some fields, or None if no field is left."""
    rest = re.sub(r"\{(\w+)(:\w)?\}", lambda field: "*" if field[1] in names else field[0], pattern)
    return rest if "{" in rest else None
