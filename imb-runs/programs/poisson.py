"""PETSc's conjugate gradients on a Laplacian, whose star forests use windows.

Its argument is the number of solves, each with a new matrix. Every solution is all ones, and it prints the sum of their means.
"""

import sys
import time

from petsc4py import PETSc

SIDE = 32

PETSc.Options().insertString("-sf_type window -ksp_type cg -ksp_rtol 1e-13")
grid = PETSc.DMDA().create([SIDE, SIDE], stencil_width=1)
laplacian = grid.createMatrix()
for row in range(*laplacian.getOwnershipRange()):
    beside = [other for other in (row - 1, row + 1) if other // SIDE == row // SIDE]
    columns = beside + [other for other in (row - SIDE, row + SIDE) if 0 <= other < SIDE**2]
    laplacian.setValues(row, [row, *columns], [4] + [-1] * len(columns))
laplacian.assemble()
total, start = 0.0, time.perf_counter()
for _ in range(int(sys.argv[1])):
    matrix = laplacian.copy(grid.createMatrix())
    solution, image = matrix.createVecs()
    solution.set(1)
    matrix.mult(solution, image)
    solver = PETSc.KSP().create()
    solver.setOperators(matrix)
    solver.setFromOptions()
    solver.solve(image, solution)
    total += solution.sum() / SIDE**2
    for made in (solver, image, solution, matrix):
        made.destroy()
PETSc.Sys.Print(f"answer {total}\nseconds {time.perf_counter() - start}")
