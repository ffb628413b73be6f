"""Ingest two climate runs, find the hot windows, and learn to predict their last year.

The data is the Met Office's, from the iris-sample-data package (UK Open Government Licence).
"""

import argparse
import shutil
from pathlib import Path

import iris_sample_data
import torch

import headrace
from headrace_indexing import ingest

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--engine", default="local", choices=["local", "spark"])
parser.add_argument("--folder", type=Path, default=Path(".demo"))
arguments = parser.parse_args()

hot = {}
for run in ("E1", "A1B"):
    dataset = arguments.folder / f"{run}-{arguments.engine}"
    shutil.rmtree(dataset, ignore_errors=True)
    source = Path(iris_sample_data.path, f"{run}_north_america.nc")
    ingest(
        source, dataset, block={"time": 4, "latitude": 8, "longitude": 8}, engine=arguments.engine
    )
    hot[run] = headrace.open(dataset).query(
        "SELECT air_temperature FROM windows WHERE max(air_temperature) > 304",
        window={"time": 4, "latitude": 8, "longitude": 8},
        stride={"time": 1, "latitude": 4, "longitude": 4},
    )
    print(f"== Scenario {run}: where does a year average over 304 K?\n{hot[run].explain()}\n")

stats = hot["A1B"].stats()["air_temperature"]
batches = hot["A1B"].to_torch(
    batch_size=32,
    shuffle=True,
    transform=lambda batch: (batch["air_temperature"] - stats["mean"]) / stats["std"],
)
torch.manual_seed(0)
model = torch.nn.Conv2d(3, 1, kernel_size=3, padding=1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
print(f"== Predicting the fourth year from three, in {len(batches)} steps an epoch")
for epoch in range(5):
    batches.set_epoch(epoch)
    total = 0.0
    for years in batches:
        loss = torch.nn.functional.mse_loss(model(years[:, :3]), years[:, 3:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: mean loss {total / len(batches):.4f}")
