"""Scales made-up sensor readings per sensor, then uses the fit on a new report.

Usage: python sensors.py [FOLDER]. It writes raw/ and out/ there, by default beside this file.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import shardmill

SPEC = Path(__file__).with_name("sensors.yaml")
SENSORS = {"celsius": (70, 5), "pascal": (200_000, 9_000), "rpm": (1_500, 120)}  # Mean and std.
MACHINES = {"lathe": 400, "press": 30}  # Typical hours until the next repair.
NEW_MACHINE, FIRST_TEST_DAY = "drill", 25


def write_reports(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for day in range(30):
        machines = MACHINES | ({NEW_MACHINE: 100} if day >= FIRST_TEST_DAY else {})
        with open(folder / f"reports-{day:02}.jsonl", "w") as lines:
            for machine in random.choice(list(machines), 50):
                answered = random.permutation(list(SENSORS))[: random.integers(1, 4)]
                report = {
                    "day": day,
                    "machine": machine,
                    "load": random.uniform(0, 100),
                    "sensor": answered.tolist(),
                    "reading": [random.normal(*SENSORS[sensor]) for sensor in answered],
                    "hours_left": random.exponential(machines[machine]),
                }
                print(json.dumps(report), file=lines)


def main(folder: Path) -> None:
    write_reports(folder / "raw")
    if folder.resolve() != SPEC.parent.resolve():
        shutil.copy(SPEC, folder)
    manifest = shardmill.run(folder / SPEC.name, overwrite=True)
    print("Test rows with an unseen key:", manifest.select("test")[0].unseen)

    transform = shardmill.load_transform(folder / "out" / "sensors")
    by_sensor = transform.statistics["z_score(reading, per=sensor)"]
    print(*by_sensor.select(["sensor", "count", "mean", "std"]).to_pylist(), sep="\n")

    new = {
        "machine": ["press"],
        "load": [80],
        "sensor": [["rpm", "celsius"]],
        "reading": [[1740, 70]],
    }
    print("Scaled readings:", transform.apply(new)["reading"][0])
    print("A prediction of 0.5, in hours:", transform.invert("hours_left", [0.5], keys=new)[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SPEC.parent)
