import io

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads import cifar_resnet50, vit_food101

LABELS = [0, 0, 0, 1, 1, 1]


def png(number, mode="RGB"):
    """Grey noise, so that it looks the same in every mode."""
    pixels = np.random.default_rng(number).integers(256, size=(36, 48), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "PNG")
    return file.getvalue()


def write_folders(root, mode="RGB", labels=LABELS):
    for number, label in enumerate(labels):
        (root / f"class{label}").mkdir(parents=True, exist_ok=True)
        (root / f"class{label}/{number}.PNG").write_bytes(png(number, mode))


def table(column, labels=LABELS, encode=png):
    cells = [{"bytes": encode(number), "path": None} for number in range(len(labels))]
    rows = datasets.Dataset.from_dict({column: cells, "label": labels})
    return rows.cast_column(column, datasets.Image())


@pytest.fixture
def read(folder, first_batches):
    def read(factory=cifar_resnet50, steps=4, workers=None, **fields):
        case = Case(**{"batch_size": 2, "data": str(folder), **fields})
        return first_batches(factory(case, loader_workers=workers), steps)

    return read


@pytest.fixture
def read_clean(read, tmp_path):
    write_folders(tmp_path / "clean")
    return lambda *args, **kwargs: read(*args, data=str(tmp_path / "clean"), **kwargs)


@pytest.mark.parametrize(("factory", "pixels"), [(cifar_resnet50, 32), (vit_food101, 112)])
def test_images_keep_their_labels_and_travel_as_uint8(folder, factory, pixels):
    for name, colour in [("b", (0, 200, 0)), ("a", (200, 0, 0)), ("c", (0, 0, 200))]:
        (folder / name).mkdir()
        Image.new("RGB", (50, 70), colour).save(folder / name / "photo.jpg")
    training = factory(Case(batch_size=3, data=str(folder)))
    batch = next(training.batches)
    assert (batch["images"].dtype, batch["images"].shape) == (torch.uint8, (3, 3, pixels, pixels))
    assert batch["images"].sum((2, 3)).argmax(1).tolist() == batch["labels"].tolist()
    assert sorted(batch["labels"].tolist()) == [0, 1, 2]
    assert training.loss(training.model, batch).isfinite()


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P"])
def test_other_colour_modes_give_the_same_batches(read, read_clean, folder, mode):
    write_folders(folder, mode)
    assert read() == read_clean()


@pytest.mark.parametrize("place", ["train", "food101", "food101/train", "food-101/images"])
def test_only_the_training_images_are_read(read, read_clean, folder, place):
    write_folders(folder / place)
    write_folders(folder / "test", labels=[5])
    write_folders(folder / place / ".thumbnails", labels=[5])
    (folder / place / "about").mkdir()
    for name in ("README.md", "class0/._0.PNG", "class0/notes.txt"):
        (folder / place / name).write_text("no image")
    assert read(vit_food101) == read_clean(vit_food101)


def test_parquet_shards_give_the_same_batches(read, read_clean, folder):
    table("img").select([0, 1]).to_parquet(folder / "plain_text/train-0.parquet")
    table("img").select([2, 3, 4, 5]).to_parquet(folder / "plain_text/train-1.parquet")
    assert read() == read_clean()


@pytest.mark.parametrize(
    ("factory", "hub_id", "config", "column"),
    [
        (cifar_resnet50, "uoft-cs/cifar10", "plain_text", "img"),
        (vit_food101, "ethz/food101", "default", "image"),
    ],
)
def test_hub(read, read_clean, local_hub, factory, hub_id, config, column):
    local_hub(hub_id, config, table(column))
    assert read(factory, data="hub") == read_clean(factory)


@pytest.mark.parametrize("factory", [cifar_resnet50, vit_food101])
def test_two_ranks_augment_as_one_process_does(read_clean, factory):
    ranks = [read_clean(factory, batch_size=1, world_size=2, rank=rank) for rank in (0, 1)]
    joined = [{name: a[name] + b[name] for name in a} for a, b in zip(*ranks, strict=True)]
    assert joined == read_clean(factory)


def test_loader_workers_do_not_change_the_batches(read_clean):
    assert read_clean(workers=2) == read_clean(workers=0)


def test_each_epoch_augments_anew_and_leaves_the_global_generator_alone(folder):
    write_folders(folder, labels=[0])
    batches = vit_food101(Case(batch_size=1, data=str(folder))).batches
    state = torch.get_rng_state()
    assert not torch.equal(next(batches)["images"], next(batches)["images"])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("content", "workers"), [(b"<html>", 0), (png(0)[:200], 1)], ids=["not-an-image", "cut-short"]
)
def test_a_broken_image_is_named(read, folder, content, workers):
    write_folders(folder)
    (folder / "class1/4.PNG").write_bytes(content)
    with pytest.raises(HwbenchError, match=r"^\S+class1/4.PNG: broken image: [^\n]+$"):
        read(workers=workers)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (range(11), "data: too many classes: 11 subfolders hold images, and the model has 10"),
        ([0], "data: too little data.* needs 2 images, and there are 1"),
        ([], "data: no images; expected a subfolder of them for each class"),
    ],
)
def test_bad_folders(read, folder, labels, message):
    write_folders(folder, labels=labels)
    with pytest.raises(HwbenchError, match=message):
        read()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "picture"}, "a.parquet: no column 'img'; it has picture, label"),
        ({"column": "img", "labels": [0, 10]}, "a.parquet, row 2: label 10 is not one of"),
        ({"column": "img", "encode": lambda _: b"?"}, r"a.parquet, row \d: broken image"),
    ],
)
def test_bad_table(read, folder, arguments, message):
    table(**arguments).to_parquet(folder / "a.parquet")
    with pytest.raises(HwbenchError, match=message):
        read()


def test_loader_workers_must_be_a_count(read):
    with pytest.raises(HwbenchError, match="loader_workers must be a whole number"):
        read(workers=-1)
