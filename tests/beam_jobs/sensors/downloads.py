"""Writes small made-up copies of the public data sets, as they lie on disk after unpacking.

Every channel is a straight line in time, so the value of any step of any window is known.
"""

import numpy as np

PDF = b"%PDF-1.4\n\x00\xff\xfe\n"
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X"
HHAR_START = 1_424_696_633_913_248_572
WISDM_START = 49_105_962_326_000


def signal(seconds, channels):
    """Returns the values `[times, channels]`. A channel's number is also its value at time 0."""
    return np.add.outer(np.asarray(seconds) / 8, np.asarray(channels, float))


def cells(seconds, channels):
    return [f"{value:.7f}" for value in signal([seconds], channels)[0]]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_bytes = isinstance(content, bytes)
    path.write_bytes(content if is_bytes else "".join(f"{line}\n" for line in content).encode())


def hhar(root):
    """Each device stands for 4.5 s, does nothing for 1 s, and walks for 3.5 s."""
    folder = root / "Activity recognition exp"
    devices = {
        "Phones": [("a", "nexus4_1", 200), ("a", "samsungold_1", 50), ("b", "nexus4_1", 100)],
        "Watch": [("a", "gear_1", 100)],
    }
    for kind, own in devices.items():
        for sensor, channels, delay in ("accelerometer", (1, 2, 3), 0), ("gyroscope", (4, 5, 6), 3):
            lines = ["Index,Arrival_Time,Creation_Time,x,y,z,User,Model,Device,gt"]
            for user, device, rate in own:
                if sensor == "gyroscope" and device == "samsungold_1":
                    continue
                times = list(range(delay * 10**6, 9 * 10**9, 10**9 // rate))
                times.insert(rate + int(0.3 * rate), times.pop(rate))  # This row is 0.3 s late.
                for index, ns in enumerate(times):
                    label = "stand" if ns < 4.5e9 else "null" if ns < 5.5e9 else "walk"
                    arrival = (HHAR_START + ns) // 10**8 * 100
                    row = [index, arrival, HHAR_START + ns, *cells(ns / 1e9, channels)]
                    lines.append(",".join(map(str, [*row, user, device[:-2], device, label])))
            write(folder / f"{kind}_{sensor}.csv", lines)
            write(root / "__MACOSX" / folder.name / f"._{kind}_{sensor}.csv", APPLE_DOUBLE)
    write(folder / "readme.txt", ["The Heterogeneity Dataset for Human Activity Recognition"])
    write(root / "Still exp/Phoneonback/3Renault-AH/Samsung-Galaxy-S3 Mini.csv", ["1,2,3"])


def wisdm(root):
    """User 33 jogs for 21 s and walks for 11 s. User 11 walks for 11 s, on the same clock."""

    def records(user, activity, start, stop):
        return [
            f"{user},{activity},{WISDM_START + step * 50_000_000},"
            + ",".join(cells(step / 20, (1, 2, 3)))
            + ";"
            for step in range(start * 20, stop * 20)
        ]

    lines = records(33, "Jogging", 0, 21) + records(33, "Walking", 21, 32)
    lines[10:12] = [lines[10] + lines[11]]
    lines[30:30] = [""]
    lines[60:60] = ["33,Jogging,0,0,0,0.0;"] * 3
    other = [line.replace(";", ",;") for line in records(11, "Walking", 0, 11)]
    other[50] = other[50].rsplit(",", 2)[0] + ","  # This row has no z, and no semicolon.
    folder = root / "WISDM_ar_v1.1"
    write(folder / "WISDM_ar_v1.1_raw.txt", lines + other)
    for name in "readme.txt", "WISDM_ar_v1.1_raw_about.txt", "WISDM_ar_v1.1_trans_about.txt":
        write(folder / name, ["WISDM_ar_v1.1_raw.txt", "Number of examples: 1,098,207"])
    write(folder / "WISDM_ar_v1.1_transformed.arff", ["@relation person_activities_labeled"])


WISDM2019_STARTS = {"phone": 252_207_666_810_782, "watch": 90_426_708_196_641}


def wisdm2019(root):
    """The activities A, B and S last 11 s each. They were not recorded in the order of the rows."""
    folder = root / "wisdm-dataset" / "wisdm-dataset"
    for subject in 1600, 1601:
        for device, start in WISDM2019_STARTS.items():
            for sensor, channels, rate in ("accel", (1, 2, 3), 20), ("gyro", (4, 5, 6), 25):
                lines = []
                for activity, begin in ("A", 100), ("B", 0), ("S", 50):
                    if (subject, device, sensor, activity) == (1601, "phone", "accel", "B"):
                        continue
                    for step in range(begin * rate, (begin + 11) * rate):
                        values = ",".join(cells(step / rate, channels))
                        ns = start + step * 10**9 // rate
                        lines.append(f"{subject},{activity},{ns},{values};")
                stem = f"{device}/{sensor}/data_{subject}_{sensor}_{device}"
                write(folder / f"raw/{stem}.txt", lines)
                write(folder / f"arff_files/{stem}.arff", ["@relation person_activities_labeled"])
    write(folder / "raw/phone/accel/.DS_Store", APPLE_DOUBLE)
    write(folder / "activity_key.txt", ["walking = A", "jogging = B", "folding = S"])
    write(folder / "README.txt", ["See the description."])
    write(folder / "WISDM-dataset-description.pdf", PDF)


UCI_CHANNELS = [f"{s}_{axis}" for s in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"]
# These are the subject, the label and the first step of each window.
UCI_WINDOWS = {
    "train": [(1, 5, 0), (1, 5, 64), (1, 5, 128), (1, 4, 1000), (3, 4, 1064), (3, 1, 3000)],
    "test": [(2, 6, 0), (2, 6, 64)],
}


def uci_har(root):
    folder = root / "UCI HAR Dataset"
    for split, windows in UCI_WINDOWS.items():
        write(folder / split / f"subject_{split}.txt", [window[0] for window in windows])
        write(folder / split / f"y_{split}.txt", [window[1] for window in windows])
        write(folder / split / f"X_{split}.txt", ["  2.8858451e-001" * 561] * len(windows))
        for channel, name in enumerate(UCI_CHANNELS):
            lines = []
            for *_, first in windows:
                values = signal((first + np.arange(128)) / 50, [channel - 4])[:, 0]
                line = "".join(f"{value:15.7e}" for value in values)
                lines.append(line.replace("e+", "e+0").replace("e-", "e-0") + "\r")
            write(folder / split / "Inertial Signals" / f"{name}_{split}.txt", lines)
        write(root / "__MACOSX" / folder.name / split / f"._y_{split}.txt", APPLE_DOUBLE)
    write(folder / "activity_labels.txt", ["1 WALKING", "4 SITTING", "5 STANDING", "6 LAYING"])
    for name in "README.txt", "features.txt", "features_info.txt":
        write(folder / name, ["1 tBodyAcc-mean()-X"])
    return folder


def pamap2(root):
    """From 8.38 s on, a subject does nothing for 1 s, lies for 6.5 s and jumps rope for 5.5 s.

    The hand's unit drops out for 0.05 s, and subject 102's ankle for a second of the jumping.
    """
    folder = root / "PAMAP2_Dataset"
    for name in "Protocol/subject101", "Protocol/subject102", "Optional/subject101":
        lines = []
        for step in range(1300):
            seconds = (838 + step) / 100
            label = 9 if "Optional" in name else 0 if step < 100 else 1 if step < 750 else 24
            row = [f"{seconds:g}", str(label), *cells(seconds, range(3, 55))]
            if step % 11:
                row[2] = "NaN"
            if 300 <= step < 305:
                row[3:20] = ["NaN"] * 17
            if name.endswith("102") and 1000 <= step < 1100:
                row[37:54] = ["NaN"] * 17
            lines.append(" ".join(row))
        write(folder / f"{name}.dat", lines)
    for name in "readme", "DataCollectionProtocol", "subjectInformation":
        write(folder / f"{name}.pdf", PDF)


def mhealth(root):
    """A subject has 50 rows of no activity, 160 of standing, 50 of none, and 110 of jumping."""
    labels = [0] * 50 + [1] * 160 + [0] * 50 + [12] * 110
    for subject in 1, 10:
        rows = [[*cells(row / 50, range(1, 24)), str(label)] for row, label in enumerate(labels)]
        write(root / f"MHEALTHDATASET/mHealth_subject{subject}.log", map("\t".join, rows))
    write(root / "MHEALTHDATASET/README.txt", ["Column 1: acceleration from the chest sensor"])


def motionsense(root):
    """Each trial has 160 rows."""
    titles = ["attitude.roll", "attitude.pitch", "attitude.yaw"]
    titles += [
        f"{s}.{axis}" for s in ("gravity", "rotationRate", "userAcceleration") for axis in "xyz"
    ]
    folders = {
        "A_DeviceMotion_data/A_DeviceMotion_data": titles,
        "B_Accelerometer_data": list("xyz"),
        "C_Gyroscope_data": list("xyz"),
    }
    for folder, header in folders.items():
        rows = [[str(row), *cells(row / 50, range(1, len(header) + 1))] for row in range(160)]
        for trial in "dws_1", "dws_11", "wlk_7":
            for subject in 1, 24:
                lines = map(",".join, [["", *header], *rows])
                write(root / "data" / folder / trial / f"sub_{subject}.csv", lines)
    write(
        root / "data/A_DeviceMotion_data/__MACOSX/A_DeviceMotion_data/dws_1/._sub_1.csv",
        APPLE_DOUBLE,
    )
    write(root / "data/data_subjects_info.csv", ["code,weight,height,age,gender", "1,102,188,46,1"])
    write(root / "README.md", ["# MotionSense"])
