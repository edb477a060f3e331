"""Helpers over TVM's TIR that know no format and no target."""
