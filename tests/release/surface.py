"""Describe what a program can use of shardmill, and say where a description breaks an older one."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import beam_jobs
import shardmill
from tests import inputs
from tests.outputs import command, manifest, shards
from tests.release.cases import CASES, FIRST, JOB_CLASSES, SECOND, printed, printed_json, rejects

CHECKOUT = Path(__file__).parents[2]

MODULES = ("shardmill", "beam_jobs", *(f"beam_jobs.{m}" for m in (*JOB_CLASSES, "job", "file_job")))
COMMANDS = (*JOB_CLASSES, "demo", "info", "verify", "head", "report")
FORMAT2_COMMANDS = ("diff", "rollback", "index")
LIGHT_COMMANDS = ("info", "verify", "head", "diff", "report")

_PROTOCOLS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__len__", "__next__")
# What a class inherits from these changes with their versions, and is not ours to promise.
_LIBRARIES = ("builtins", "apache_beam", "tensorflow")
_CONSTANTS = ("name", "default_normalize", "exit_status")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# One word, or numbers. Other defaults may be reworded, so `defaults` takes them from a run.
_DEFAULT = re.compile(r"default: ([^\s()]+|[-\d. ]+)\)?$")
_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
# The keys of these objects depend on the libraries in use, or on where the input lies.
_VARYING_KEYS = (".versions", ".transform.files", ".schema.details.headers")


# Python


def exported(module_name):
    return sorted(getattr(importlib.import_module(module_name), "__all__", ()))


def signature(function):
    """Each parameter's name to its kind and, if it has one, its default."""

    def described(parameter):
        if parameter.default is parameter.empty:
            return parameter.kind.name
        default = "MISSING" if parameter.default is dataclasses.MISSING else repr(parameter.default)
        return f"{parameter.kind.name} = {default}"

    return {name: described(p) for name, p in inspect.signature(function).parameters.items()}


def signature_faults(old, new):
    """Why a call that fits `old` may fail, or mean something else, with `new`."""
    faults = []
    for place, (name, text) in enumerate(old.items()):
        kind, _, default = text.partition(" = ")
        new_kind, _, new_default = new.get(name, "").partition(" = ")
        if name not in new:
            faults.append(f"{name} is gone")
        elif new_kind != kind and (kind.startswith("VAR") or new_kind != "POSITIONAL_OR_KEYWORD"):
            faults.append(f"{name} was {kind} and is {new_kind}")
        elif kind in _POSITIONAL and list(new).index(name) != place:
            faults.append(f"{name} has moved")
        elif default and new_default != default:
            faults.append(f"the default of {name} was {default} and is {new_default or 'gone'}")
    required = (n for n, text in new.items() if " = " not in text and not text.startswith("VAR"))
    return faults + [f"{name} is new and has no default" for name in required if name not in old]


def _members(kind, instance=None):
    """A field and a property are both attributes, so one may become the other."""
    bases = (base for base in kind.__mro__ if base.__module__.split(".")[0] not in _LIBRARIES)
    names = {name for base in bases for name in vars(base)} | {*getattr(instance, "__dict__", ())}
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    public = sorted(n for n in {*names, *fields} if not n.startswith("_") or n in _PROTOCOLS)
    members = {name: getattr(kind, name, None) for name in public}
    methods = [name for name, own in members.items() if inspect.isroutine(own) and callable(own)]
    return {
        "calls": {name: signature(getattr(kind, name)) for name in methods},
        "attributes": [name for name in public if name not in methods],
        "fields": [name for name in fields if name in public],
        "tuple": list(getattr(kind, "_fields", ())),
    }


def _class(kind, exports):
    raised = kind("path", "cause") if issubclass(kind, Exception) else None
    description = _members(kind, raised)
    if inspect.isfunction(kind.__init__) or description["tuple"]:
        description["calls"]["()"] = signature(kind)
    known = {value: name for name, value in exports.items()}
    known |= {base: base.__name__ for base in (Exception, ValueError, tuple)}
    constants = {name: getattr(kind, name, None) for name in _CONSTANTS}
    return description | {
        "bases": [known[base] for base in kind.__mro__[1:] if base in known],
        "constants": [f"{n} = {v}" for n, v in constants.items() if isinstance(v, str | int)],
        "patterns": list(getattr(kind, "patterns", ())),
    }


def python_objects(release):
    """Exported functions and classes, and what they return, whose class may have any name."""
    exports = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (shardmill, beam_jobs)
        for name in package.__all__
    }
    exports = {name: value for name, value in exports.items() if callable(value)}
    data = CASES["har"].data
    found = shardmill.read_manifest(data)
    returned = {
        "iter_examples()": shardmill.iter_examples(data, "train"),
        "iter_records()[0]": next(shardmill.iter_records(shards(data, "train")[0])),
        "load_transform()": beam_jobs.load_transform(data),
        "read_manifest()": found,
        "read_manifest().features[name]": found.features["acc"],
        "read_manifest().splits[name]": found.splits["train"],
        "read_manifest().splits[name].shards[0]": found.splits["train"].shards[0],
    }
    if release != FIRST:
        data = SECOND.cases["nightly"].data
        returned["source()"] = shardmill.source(data, "train")
        returned["serving_module()"] = beam_jobs.serving_module(data)
        returned["read_manifest().shards[0].index"] = shardmill.read_manifest(data).shards[0].index
    return {
        name: _class(value, exports)
        if inspect.isclass(value)
        else {"calls": {"()": signature(value)}}
        for name, value in exports.items()
    } | {name: _members(type(value), value) for name, value in returned.items()}


def object_faults(old, new):
    faults = []
    for name, parameters in old["calls"].items():
        if name in new["calls"]:
            faults += [f"{name}: {f}" for f in signature_faults(parameters, new["calls"][name])]
        else:
            faults.append(f"{name} cannot be called")
    for key in ("attributes", "fields", "bases", "constants", "patterns"):
        faults += [f"{key}: {n} is gone" for n in old.get(key, ()) if n not in new.get(key, ())]
    if old.get("tuple") and old["tuple"] != new.get("tuple"):  # even a new item breaks unpacking
        faults.append(f"it unpacked as {old['tuple']} and now does as {new.get('tuple')}")
    return faults


# Flags


def printed_by_light(*arguments, status=0):
    """Runs the entry point that the light distribution declares, and returns its stdout."""
    project = tomllib.loads((CHECKOUT / "reader" / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["shardmill"].split(":")
    program = (sys.executable, "-c", f"from {module} import {function}; {function}()")
    return command(*arguments, program=program, status=status, cwd=CHECKOUT).stdout


def flags(name):
    """Every flag in `--help`, with its number of values, and its choices and default if shown.

    The name is that of a command, or "shardmill" for the flags that come before one. With "light "
    in front, it is the light distribution's.
    """
    run = printed_by_light if name.startswith("light ") else printed
    words = [word for word in name.split() if word not in ("light", "shardmill")]
    with mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1"):
        text = run(*words, "--help")
    found = {}
    for entry in re.findall(r"^  (-.*(?:\n {3,}\S.*)*)", text, re.MULTILINE):
        spellings, *about = re.split(r"\s{2,}", entry)
        for spelling in spellings.split(", "):
            flag, *values = spelling.split()
            found[flag] = {"values": "1 or more" if "...]" in values else len(values)}
            if values and re.fullmatch(r"[a-z_]+(\|[a-z_]+)+", values[0]):
                found[flag]["choices"] = values[0].split("|")
            if default := _DEFAULT.search(" ".join(about)):
                found[flag]["default"] = default[1]
    return found


def flag_faults(old, new):
    faults = []
    for name, was in old.items():
        if name not in new:
            faults.append(f"{name} is gone")
            continue
        now = new[name]
        changed = (key for key in ("values", "default") if key in was and now.get(key) != was[key])
        faults += [f"{name}: {key} was {was[key]} and is {now.get(key)}" for key in changed]
        lost = (choice for choice in was.get("choices", ()) if choice not in now.get("choices", ()))
        faults += [f"{name}: the choice {choice} is gone" for choice in lost]
    return faults


# JSON


def json_outputs(root, release):
    """Runs each job with no optional flag, and the other commands. Returns all their JSON."""
    _write_inputs(root)
    outputs = {}
    for job in JOB_CLASSES:
        data = root / f"{job}-data"
        outputs[f"{job} summary"] = printed_json(job, "--input", root / job, "--output", data)
        outputs[f"{job} manifest"] = manifest_with_inputs(data)

    data, bare = root / "har-data", root / "yt8m" / "train0.tfrecord"
    har = ("har", "--input", root / "har", "--output", data)
    outputs["unchanged summary"] = printed_json(*har)
    outputs["dry run summary"] = printed_json(*har, "--dry-run", "--force")
    sound = inputs.csv_line(inputs.har_values(9))
    inputs.write_files(root / "har", {"train/new.csv": sound, "train/bad.csv": "1,2,3\n"})
    outputs["usage failure"] = printed_json(*har, status=2)
    outputs["data failure"] = printed_json(*har, "--append", status=1)
    outputs["append summary"] = printed_json(*har, "--append", "--max-bad-records", 1)
    outputs["append manifest"] = manifest_with_inputs(data)
    outputs["rejects"] = rejects(data)
    for name in ("info", "verify", "head"):
        outputs[name] = printed_json(name, data)
        outputs[f"{name} on files"] = printed_json(name, bare)
    if release != FIRST:
        outputs |= _format2_outputs(root, data, har)
    shards(data, "train")[0].unlink()
    outputs["verify with faults"] = printed_json("verify", data, status=1)
    return outputs


def _format2_outputs(root, data, har):
    """`data` is a data set with one append, and `har` is the command that wrote it."""
    older = shutil.copytree(CASES["har"].data, root / "format1")
    outputs = {
        "diff": printed_json("diff", older, data),
        "diff of equals": printed_json("diff", data, data),
        "index": printed_json("index", older),
        "unchanged index": printed_json("index", older),
        "rollback": printed_json("rollback", shutil.copytree(data, root / "rolled back")),
        "strict failure": printed_json(
            *har, "--force", "--max-bad-records", 1, "--strict", status=1
        ),
    }
    for name in ("info", "verify", "head"):
        outputs[f"light {name}"] = json.loads(printed_by_light(name, data, "--json"))
    outputs["light diff"] = json.loads(printed_by_light("diff", older, data, "--json"))
    return outputs


def _write_inputs(root):
    inputs.write_videos(root / "yt8m" / "train0.tfrecord", 2)
    lines = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n)) for n in range(2)}
    inputs.write_files(root / "har", lines)
    clips = {f"{name}/0.wav": inputs.clip(inputs.tone(440)) for name in ("yes", "no")}
    inputs.write_files(root / "audio", clips)
    tiles = {0: inputs.tile_arrays(0, nobs=3, size=6, real=2)}
    inputs.write_mtlcc(root / "sentinel2", {"2016": (3, tiles)}, [0], size=6)


def json_fields(value, path=""):
    """Every place in a JSON value, as `.splits.train.shards[].path: string`."""
    found = {f"{path}: {_JSON_TYPES[type(value)]}"}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= json_fields(item, f"{path}.{'*' if path in _VARYING_KEYS else key}")
    elif isinstance(value, list):
        for item in value:
            found |= json_fields(item, f"{path}[]")
    return found


def missing_fields(old, new):
    """What was null may now hold anything."""
    nullable = {f"{field.rpartition(': ')[0]}: null" for field in new}
    return sorted({*old} - {*new} - nullable)


def manifest_with_inputs(data):
    """Format 3 keeps `inputs` out of `manifest.json`, and promises it through `read_manifest`."""
    return manifest(data) | {"inputs": shardmill.read_manifest(data)["inputs"]}


def defaults(content):
    """From the manifest of a run with no optional flag: what the defaults came to."""
    return {
        "options": content["options"],
        "classes": content["classes"],
        "analyzed_splits": content["transform"]["analyzed_splits"],
        "splits": {
            name: {
                feature: "{dtype} {shape} {encoding}".format(**entry)
                for feature, entry in split["features"].items()
            }
            for name, split in content["splits"].items()
        },
    }


def describe(root, release):
    outputs = json_outputs(root, release)
    commands = ["shardmill", *COMMANDS]
    if release != FIRST:
        commands += [*FORMAT2_COMMANDS, *(f"light {n}" for n in ("shardmill", *LIGHT_COMMANDS))]
    return {
        "modules": {name: exported(name) for name in MODULES},
        "python": python_objects(release),
        "flags": {name: flags(name) for name in commands},
        "defaults": {job: defaults(outputs[f"{job} manifest"]) for job in JOB_CLASSES},
        "statuses": {n: o["status"] for n, o in outputs.items() if "status" in o},
        "json": {name: sorted(json_fields(output)) for name, output in outputs.items()},
    }
