"""Reading the files that `[sources]` names into the catalogue, the training log and build inputs."""
