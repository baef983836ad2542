"""Runs the samples' images through the vision tower, once, so that any number of streams can start without it."""

import gc
from collections.abc import Sequence
from dataclasses import replace

import torch

from djl_neo.errors import InputError, NeoError
from djl_neo.host.compute import ComputeDevice, release_gpu_memory, release_host_memory
from djl_neo.model.dummy import agree
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import Sample, fitted
from djl_neo.model.skeleton import one_line
from djl_neo.progress import Progress


def with_image_features(model: LazyModel, samples: Sequence[Sample], compute: ComputeDevice) -> list[Sample]:
    """The tower is in memory only during this call, and only one sample's pixels are at a time."""
    samples = list(samples)
    if waiting := [number for number, each in enumerate(samples) if each.images and each.images.process]:
        _add_features(model, samples, waiting, compute)
        gc.collect()  # a runner and its model refer to each other
        release_gpu_memory()
        release_host_memory()
    return samples


def _add_features(model: LazyModel, samples: list[Sample], waiting: list[int], compute: ComputeDevice) -> None:
    runner, progress = model.runner(compute.device), Progress("Vision tower, request", len(waiting), unit="request")
    model.fill_tower(runner.model, compute.device, torch.float32)
    for done, number in enumerate(waiting, 1):
        sample = samples[number]
        assert sample.images and sample.images.process
        try:
            with runner.tower.recording(compute) as features:
                batch = runner.start(fitted(sample.images.process(), sample.ids), torch.float32)
            if not batch.hidden.isfinite().all():
                raise InputError("The vision tower gives NaN or infinity; check the model's weights and its processor.")
            if done == 1 and not agree(batch.hidden, runner.start_with_images(sample.inputs, features).hidden):
                raise ValueError("it also reads the pixels outside its vision tower")
        except (NeoError, MemoryError):
            raise
        except torch.OutOfMemoryError as error:
            raise NeoError(
                f"The images of a request of {len(sample):,} tokens do not fit the vision tower in GPU memory; free "
                "the GPU, or give smaller images."
            ) from error
        except Exception as error:  # anything that its code raises
            raise InputError(
                f"{model.config.architecture_name} cannot be run on images a layer at a time ({one_line(error)}); "
                "give data without images."
            ) from error
        samples[number] = replace(sample, images=replace(sample.images, process=None, features=tuple(features)))
        progress.show(done)
