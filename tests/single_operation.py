"""Running one operation of a plan, which is how tests reach the library's internal operators."""

import ctypes

from rowloom.runtime.native.operations import KINDS, Buffer, Operation, Step


def buffer_of(array):
    """A buffer whose rows are the array's first axis."""
    return Buffer(array.ctypes.data, array.strides[0], array[0].size)


def lone_pool(library, scratch_bytes):
    """The address of a pool of one thread."""
    pool = library.zeros(library.call("rowloom_pool_bytes", 1, result=ctypes.c_size_t))
    library.call("rowloom_pool_set", pool, 1, library.zeros(scratch_bytes), scratch_bytes)
    return pool.ctypes.data


def run_operation(library, pool, arguments, **step):
    operation = Operation(KINDS.index(type(arguments)), True, library.structure(arguments).ctypes.data)
    operations = library.structure(operation).ctypes.data_as(ctypes.POINTER(Operation))
    library.call("rowloom_run_step", pool, library.structure(Step(operations, 1, **step)))
