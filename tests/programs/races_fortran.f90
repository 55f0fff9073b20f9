! races_fortran: a get's result is read before the flush. For two ranks.
program races_fortran
  use mpi_f08
  use, intrinsic :: iso_c_binding, only: c_ptr
  implicit none
  type(MPI_Win) :: window
  type(c_ptr) :: base
  integer, volatile :: got, early
  integer :: rank

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Win_allocate(64_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, window)
  call MPI_Win_lock_all(0, window)
  call MPI_Get(got, 1, MPI_INTEGER, 1 - rank, 0_MPI_ADDRESS_KIND, 1, MPI_INTEGER, window) ! race: result
  early = got ! race: result
  call MPI_Win_flush_all(window)
  if (got /= 0) error stop "the window does not start as zeros"
  call MPI_Win_unlock_all(window)
  call MPI_Win_free(window)
  call MPI_Finalize()
  print "(a, i0, a)", "rank ", rank, " has finished"
end program
