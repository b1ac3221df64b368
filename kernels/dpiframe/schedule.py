"""Finding the independent branches, and giving each a stream and each step its turn."""

from itertools import chain, zip_longest

from kernels.dpiframe.fuse import Step

ORDERS = ("breadth", "breadth-shortest", "depth", "single")
MAX_STREAMS = 4


def schedule(steps: list[Step], order: str) -> list[Step]:
    """The steps in launch order, with their streams set.

    Branches that can start together are launched in turns, beginning with the one that has the most steps, or the one
    that the model uses first. `depth` launches one branch after another, and `single` does so on one stream.
    """
    waiting = _branches(steps)
    launched: list[Step] = []
    while waiting:
        done = set(launched)
        ready = [branch for branch in waiting if done.issuperset(branch[0].after)]
        waiting = [branch for branch in waiting if branch not in ready]
        ready.sort(key=lambda branch: len(branch) if order == "breadth-shortest" else -len(branch))
        taken: list[int] = []
        for branch in ready if order != "single" else ():
            choices = [*sorted(step.stream for step in branch[0].after), *range(MAX_STREAMS)]
            taken.append(min(choices, key=taken.count))
            for step in branch:
                step.stream = taken[-1]
        turns = zip_longest(*ready) if order.startswith("breadth") else ready
        launched += [step for step in chain.from_iterable(turns) if step is not None]
    return launched


def _branches(steps: list[Step]) -> list[list[Step]]:
    """The longest runs with no fork or join inside."""
    followers = {step: sum(step in other.after for other in steps) for step in steps}
    branches: list[list[Step]] = []
    for step in steps:
        if len(step.after) == 1 and followers[step.after[0]] == 1:
            next(branch for branch in branches if branch[-1] is step.after[0]).append(step)
        else:
            branches.append([step])
    return branches
