"""The searcher for a device."""

from kernels.search.contents import Contents, Searcher
from kernels.search.cpu import CpuSearcher
from kernels.search.gpu import GpuSearcher


def make_searcher(contents: Contents) -> Searcher:
    return GpuSearcher(contents) if contents.vectors.halves.is_cuda else CpuSearcher(contents)
