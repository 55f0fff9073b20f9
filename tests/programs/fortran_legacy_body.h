! The part of fortran_legacy.f90 that is the same for both bindings.
  integer(MPI_ADDRESS_KIND), parameter :: origin = 0, bytes = 8
  integer(MPI_ADDRESS_KIND) :: value
  integer, volatile :: sums(2)
  integer :: mine(2), ranks, peer, win, request, status(MPI_STATUS_SIZE), error
  logical :: found

  sums = 0
  mine = [1, 10]
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call MPI_Win_create(sums, bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, error)
  call check_served(win)
  call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, found, error)
  if (.not. found .or. value /= bytes) error stop "wrong size"
  call MPI_Win_get_attr(win, MPI_WIN_DISP_UNIT, value, found, error)
  if (.not. found .or. value /= 4) error stop "wrong unit"

  call MPI_Win_lock_all(0, win, error)
  do peer = 0, ranks - 1
    call MPI_Raccumulate(mine, 2, MPI_INTEGER, peer, origin, 2, MPI_INTEGER, MPI_SUM, win, request, error)
    call MPI_Wait(request, status, error)
  end do
  call MPI_Win_unlock_all(win, error)
  call MPI_Win_free(win, error)
  if (any(sums /= ranks * mine)) error stop "wrong sums"
contains
  include "served_f90.h"
