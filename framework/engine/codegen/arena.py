"""Packs temporary buffers into one allocation, reusing memory so that it stays in the CPU's cache."""

from collections.abc import Mapping

from noisyrl.framework.engine.codegen.calls import Buffer

_ALIGNMENT = 64  # a cache line


def assign_offsets(
    lifetimes: Mapping[Buffer, range], threads: Mapping[Buffer, set[int]]
) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's byte offset, and the total size. First fit, from the largest buffer to the smallest.

    Two buffers share memory only if one thread alone uses both, since only its calls are ordered.
    """
    extents: dict[Buffer, range] = {}
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.byte_count):
        lifetime, size = lifetimes[buffer], buffer.byte_count + -buffer.byte_count % _ALIGNMENT
        occupied = [
            extent
            for other, extent in extents.items()
            if len(threads[buffer] | threads[other]) > 1
            or (lifetimes[other].start < lifetime.stop and lifetime.start < lifetimes[other].stop)
        ]
        offset = 0
        for extent in sorted(occupied, key=lambda extent: extent.start):
            if offset + size <= extent.start:
                break
            offset = max(offset, extent.stop)
        extents[buffer] = range(offset, offset + size)
    total_size = max((extent.stop for extent in extents.values()), default=0)
    return {buffer: extent.start for buffer, extent in extents.items()}, total_size
