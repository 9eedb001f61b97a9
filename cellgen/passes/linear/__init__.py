"""From a cell with a linear state to a few cells that compute the same with fewer steps one after the other."""
