"""Running one operation of a plan, which is how tests reach the library's internal operators."""

import ctypes

from rowloom.runtime.operations import KINDS, Buffer, Operation, Step


def buffer_of(array):
    """A buffer whose rows are the array's first axis."""
    return Buffer(array.ctypes.data, array.strides[0], array[0].size)


def lone_team(library, scratch_bytes):
    """The address of a team of one thread."""
    team = library.zeros(library.call("rowloom_team_bytes", 1, result=ctypes.c_size_t))
    library.call("rowloom_team_set", team, 1, library.zeros(scratch_bytes), scratch_bytes)
    return team.ctypes.data


def run_operation(library, team, arguments, **step):
    operation = Operation(KINDS.index(type(arguments)), True, library.structure(arguments).ctypes.data)
    operations = library.structure(operation).ctypes.data_as(ctypes.POINTER(Operation))
    library.call("rowloom_run_step", team, library.structure(Step(operations, 1, **step)))
