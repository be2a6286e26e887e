"""Write the fixtures of a new format with the release that is imported.

Run `python -m tests.released.write format-3`, and add that name to `records.RELEASES`. Fixtures
stand for what users already have, so they are never written twice.
"""

import contextlib
import io
import json
import os
import pickle
import sys
import tempfile
import warnings
import zipfile
from functools import partial
from pathlib import Path

import joblib
import pytest
import torch

import kerastorch as kt
from tests.released import data, estimators, models, objects, records, runs

ALSO_BY_JOBLIB_AND_TORCH = ["models/fitted", "models/gan", "estimators/early stopping"]


@contextlib.contextmanager
def empty_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def folder_content(case):
    paths = sorted(path for path in Path().rglob("*") if path.is_file())
    return {f"{case}/{path.as_posix()}": path.read_bytes() for path in paths}


def write_pickles(results):
    pickles = {}

    def keep(group, name, make, observe):
        key = f"{group}/{name}"
        with empty_folder():
            value = make()
            pickles[f"{key}.pickle"] = pickle.dumps(value)
            if key in ALSO_BY_JOBLIB_AND_TORCH:
                for ending, dump in {"joblib": joblib.dump, "pt": torch.save}.items():
                    dump(value, buffer := io.BytesIO())
                    pickles[f"{key}.{ending}"] = buffer.getvalue()
        with empty_folder():
            seen = observe(pickle.loads(pickles[f"{key}.pickle"]))
        results.setdefault(group, {})[name] = seen

    for name, case in models.MODELS.items():
        keep("models", name, case.trained, case.observe)
    for name in estimators.ESTIMATORS:
        make, observe = estimators.trained, estimators.observe
        keep("estimators", name, partial(make, name), partial(observe, name))
    for name, (make, observe) in objects.OBJECTS.items():
        keep("objects", name, make, observe)
    return pickles


def write_files(results):
    files = {}
    results |= {"saved": {}, "backups": {}, "opened_backups": {}, "checkpoints": {}}
    for name in models.SAVED:
        with empty_folder():
            case = models.MODELS[name]
            case.trained().save("model.h5")
            files |= folder_content(f"saved/{name}")
            model = kt.load_model("model.h5", "cpu", models.CUSTOM_OBJECTS)
            results["saved"][name] = case.observe(model)
    for name in estimators.SAVED:
        with empty_folder():
            estimator = estimators.trained(name)
            estimator.save("estimator.h5")
            files |= folder_content(f"saved_estimators/{name}")
            loaded = type(estimator).load("estimator.h5", custom_objects=models.CUSTOM_OBJECTS)
            results.setdefault("saved_estimators", {})[name] = estimators.observe(name, loaded)
    for name in runs.KILLED:
        with empty_folder():
            unbroken = runs.with_backup(name)
        with empty_folder():
            with pytest.raises(KeyboardInterrupt):
                runs.with_backup(name, fatal=6)
            files |= folder_content(f"backups/{name}")
            model = kt.load_model(runs.BACKUP, "cpu", models.CUSTOM_OBJECTS)
            results["opened_backups"][name] = model.predict(data.X, verbose=0)
            results["backups"][name] = resumed = runs.with_backup(name)
        unbroken["batches run"] -= 6
        assert records.plain(resumed) == records.plain(unbroken), name
    with empty_folder():
        runs.write_checkpoints()
        files |= folder_content("checkpoints")
        results["checkpoints"] = {name: observe() for name, observe in runs.CHECKPOINTS.items()}
    return files


def names_in(pickles):
    """Return each `module:name` of kerastorch that the pickles hold."""
    found = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "kerastorch":
                found.add(f"{module}:{name}")
            return super().find_class(module, name)

    for path, content in pickles.items():
        if path.endswith(".pickle"):
            Noting(io.BytesIO(content)).load()
    return sorted(found)


def main(release):
    folder = records.HERE / release
    if folder.exists():
        raise SystemExit(f"{folder} exists, and stands for files that users already have.")
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*(is emulated|loading it will need help)")
    known = {name for _, name in records.cases("runs")}
    results = {"runs": {name: run() for name, run in runs.RUNS.items() if name not in known}}
    archives = {"pickles": write_pickles(results), "files": write_files(results)}

    folder.mkdir()
    (folder / "names.txt").write_text("\n".join(names_in(archives["pickles"])) + "\n")
    for name, content in archives.items():
        with zipfile.ZipFile(folder / f"{name}.zip", "x") as archive:
            for path, value in content.items():
                archive.writestr(zipfile.ZipInfo(path), value, zipfile.ZIP_DEFLATED, 9)
    for group, cases in results.items():
        lines = [f"{json.dumps(k)}: {json.dumps(records.plain(v))}" for k, v in cases.items()]
        (folder / f"{group}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
