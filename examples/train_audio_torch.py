"""Trains a small PyTorch CNN on spectrograms, and prints its accuracy on the split `test`.

    shardmill audio --input out/demo/inputs/clips --output out/clips --holdout test=0.2
    python train_audio_torch.py out/clips

The script needs only PyTorch and the light install of shardmill.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

import shardmill


def make_model(num_classes: int) -> nn.Module:
    """Returns a CNN that takes spectrograms [clips, 1, frames, bins], and gives logits."""
    return nn.Sequential(
        nn.Conv2d(1, 8, kernel_size=5, stride=4),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d((1, 4)),  # averages over time, and keeps four ranges of frequency
        nn.Flatten(),
        nn.Linear(16 * 4, num_classes),
    )


def main(folder: str) -> None:
    # Each example is a pair of a spectrogram [frames, bins] and its label.
    train = shardmill.source(folder, "train", as_supervised=True)
    test = shardmill.source(folder, "test", as_supervised=True)

    torch.manual_seed(0)
    model = make_model(shardmill.read_manifest(folder)["num_classes"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(train, batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(15):
        for spectrograms, labels in loader:
            loss = nn.functional.cross_entropy(model(spectrograms.unsqueeze(1)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    model.eval()
    num_right = 0
    with torch.no_grad():
        for spectrograms, labels in DataLoader(test, batch_size=64):
            guesses = model(spectrograms.unsqueeze(1)).argmax(dim=1)
            num_right += int((guesses == labels).sum())
    print(f"Accuracy {num_right / len(test):.2f} on {len(test)} test clips")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small PyTorch CNN on spectrograms.")
    parser.add_argument("folder", help="a data set that `shardmill audio` wrote")
    main(parser.parse_args().folder)
