"""The steps of an import."""

from pathlib import Path

from towers.encoder import Encoder
from towers.errors import InputError
from towers.fuxictr.checkpoint import Checkpoint, read_checkpoint
from towers.fuxictr.fields import read_fields
from towers.fuxictr.weights import convert_weights, read_architecture
from towers.ranker import Ranker, restore_module, slots_of


def import_checkpoint(folder: Path | str) -> Ranker:
    """Read a folder that holds one checkpoint, or one `.model` file. A folder that `Ranker.save` wrote works too.

    All fields come as the user's, until `Ranker.bind` says which are the ad's.
    """
    folder = Path(folder)
    if (folder / "ranker.json").is_file():
        return Ranker.load(folder)
    try:
        return _convert(read_checkpoint(folder))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{folder}: the checkpoint's YAML or JSON files lack the entry {error}") from error
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{folder}: the checkpoint's files are not as FuxiCTR 2 writes them: {error}") from error


def _convert(checkpoint: Checkpoint) -> Ranker:
    architecture = read_architecture(checkpoint)
    coders, summed = read_fields(checkpoint, architecture["settings"].get("cross_layers", 1))
    encoder = Encoder(coders)
    slots = slots_of(encoder, summed)
    tensors = convert_weights(checkpoint, architecture, encoder, slots)
    report = {"model": architecture["model"], "imported_from": checkpoint.path.name}
    return Ranker(encoder, restore_module(architecture, slots, tensors), architecture, report=report)
